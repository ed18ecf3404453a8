"""Real wheels in the installations that users end up with. Slow: `scripts/test-wheels --all`."""

from dataclasses import replace

import pytest

from ci import default_cache
from ci.__main__ import main
from ci.host import conda, engine
from ci.host.cache import Cache
from ci.host.images import BuildImages
from ci.host.log import Log
from ci.host.workshop import Workshop
from ci.publish import index
from ci.trial import sandbox
from ci.trial.interpreter import Interpreter
from ci.wheel.build import Builder
from ci.wheel.sources import Sources

CU118, CU121 = "fusedopt-cu118-torch21", "fusedopt-cu121-torch21"
LINKED = "cu118-torch21-linked"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    log = Log(tmp_path_factory.mktemp("logs") / "trial.log")
    return Workshop(Cache(default_cache()), engine.find(None, log), log)


@pytest.fixture(scope="module")
def builder(tmp_path_factory, shipped, sources):
    return Builder(shipped, sources, BuildImages("local"), tmp_path_factory.mktemp("wheelhouse"))


@pytest.fixture(scope="module")
def url(shop, builder, shipped, tmp_path_factory):
    for target in shipped.select([CU118, CU121], ["3.11"]):
        builder.deliver(shop, target)
    site = tmp_path_factory.mktemp("site")
    index.write(shipped, index.wheelhouse_links(builder.wheelhouse), site)
    with index.serve(site) as url:
        yield url


@pytest.fixture(scope="class")
def torch21(shop):
    with shop.cache.scratch() as folder:
        yield sandbox.install_torch(shop, folder, "2.1", "3.11")


def reason(info, name):
    return next(backend["reason"] for backend in info["backends"] if backend["name"] == name)


class TestBesideItsOwnTorch:
    @pytest.fixture
    def machine(self, shop, torch21):
        with sandbox.create(shop, torch21, "2.17") as machine:
            yield machine

    def test_two_pairs_live_side_by_side_and_one_can_go(self, machine, url):
        machine.install(url, CU118, CU121)
        assert machine.step()["modules"] == ["fusedopt_cu121_torch21._linked"]
        assert machine.step(LINKED)["modules"] == ["fusedopt_cu118_torch21._linked"]
        machine.pip("uninstall", "--yes", CU121)
        report = machine.step()
        assert (report["modules"], report["glibc"]) == (["fusedopt_cu118_torch21._linked"], "2.17")

    def test_a_pair_left_behind_by_an_upgrade_is_passed_over(self, machine, url, shop, builder):
        old = builder.sources
        bumped = {
            name: old.files[name].replace(f'"{old.version}"'.encode(), b'"99.0"', 1)
            for name in ("pyproject.toml", "python/fusedopt/__init__.py")
        }
        newer = replace(builder, sources=Sources(old.files | bumped))
        (base,) = builder.matrix.select(["fusedopt"], ["3.11"])
        machine.install(url, CU118)
        machine.install(url, str(newer.wheel(shop, base)))
        assert f"fusedopt {old.version}, and 99.0 is installed" in reason(machine.info(), LINKED)
        assert machine.step()["modules"] == ["fusedopt._portable"]


def test_under_another_torch_the_portable_backend_serves(shop, url):
    with shop.cache.scratch() as folder:
        torch = sandbox.install_torch(shop, folder, "2.13", "3.11")
        with sandbox.create(shop, torch, "2.28") as machine:
            machine.install(url, "--no-deps", "fusedopt", CU118)
            info = machine.info()
            assert "built for torch 2.1, and 2.13" in reason(info, LINKED)
            assert info["wheel"]["name"].endswith("-torch213")
            assert machine.step()["modules"] == ["fusedopt._portable"]


def test_under_conda_forges_torch_the_portable_backend_serves(shop, url):
    specs = ("pytorch 2.1.* cpu*", "python 3.11.*", "numpy <2", "packaging")
    prefix = conda.environment(shop.cache, shop.log, "conda-torch", *specs)
    torch = sandbox.InstalledTorch(Interpreter(prefix), sandbox.site_packages(prefix))
    with sandbox.create(shop, torch, "2.17") as machine:
        machine.install(url, "--no-deps", "fusedopt", CU118)
        assert "built with C++ ABI 0" in reason(machine.info(), LINKED)
        assert machine.step()["modules"] == ["fusedopt._portable"]


def test_a_second_build_from_an_empty_cache_gives_the_same_bytes(shop, builder):
    with shop.cache.scratch() as empty:
        for target in builder.matrix.select([CU118], ["3.11"]):
            again = builder.wheel(replace(shop, cache=Cache(empty)), target)
            assert again.read_bytes() == builder.wheel(shop, target).read_bytes(), again.name


@pytest.mark.parametrize(
    "label", ["cu117-torch113-cp39", "cu130-torch29-cp311-aarch64"], ids=["oldest", "aarch64"]
)
def test_the_far_corners_of_the_matrix_build_and_step(shipped, tmp_path, label):
    (target,) = shipped.select_exactly([label])
    pair = target.distribution
    choice = [pair.label, f"--python={target.python}", f"--arch={pair.processor.name}"]
    assert main(["build", *choice, "--image=local", f"--wheelhouse={tmp_path}"]) == 0
    assert main(["step", *choice, "--strict", f"--wheelhouse={tmp_path}"]) == 0
