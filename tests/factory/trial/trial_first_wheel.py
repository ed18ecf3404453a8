"""Checks of the real cu118-torch21 wheel that scripts/test-wheels has just built."""

import tarfile
from dataclasses import replace

import pytest

from ci import ROOT, FactoryError, default_cache
from ci.__main__ import main
from ci.host import toolchains
from ci.host.cache import Cache
from ci.host.log import Log
from ci.wheel import audit
from factory import wheels


@pytest.fixture
def wheel(first_wheel, sources):
    return ROOT / "wheelhouse" / first_wheel.filename(sources.version)


@pytest.fixture
def findings(wheel, first_wheel, sources, tmp_path):
    """What the audit says of the wheel when the matrix promises something else."""
    toolkit = first_wheel.distribution.toolkit
    cuobjdump = toolchains.cuobjdump(Cache(default_cache()), Log(tmp_path / "log"), toolkit)

    def audit_as(**changes):
        target = replace(first_wheel, distribution=replace(first_wheel.distribution, **changes))
        with pytest.raises(FactoryError) as raised:
            audit.check(wheel, target, sources, cuobjdump)
        return str(raised.value)

    return audit_as


def test_cuobjdump_sees_the_real_archs(findings, first_wheel):
    found = findings(toolkit=replace(first_wheel.distribution.toolkit, archs=(61,), ptx=()))
    assert "cuobjdump lists is [60, 61, 70, 75, 80, 86, 89, 90] and should be [61]" in found
    assert "PTX that cuobjdump lists is [60, 90] and should be []" in found


def test_the_module_shows_the_real_abi(findings, first_wheel):
    found = findings(torch=replace(first_wheel.distribution.torch, cxx11_abi=True))
    assert "linked backend: the ABI that it was compiled with is [0] and should be [1]" in found


def test_no_path_of_this_machine_is_inside(wheel):
    for name, content in wheels.read(wheel).items():
        assert bytes(default_cache().resolve()) not in content, name


def test_the_sdist_has_all_that_a_wheel_is_built_from(sources, tmp_path):
    assert main(["sdist", f"--wheelhouse={tmp_path}"]) == 0
    with tarfile.open(tmp_path / f"fusedopt-{sources.version}.tar.gz") as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == {*sources.files, "PKG-INFO"}
