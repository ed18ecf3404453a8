"""A run's bookkeeping, with cibuildwheel and the audit replaced by stand-ins."""

from types import SimpleNamespace
from zipfile import BadZipFile

import pytest

from ci import FactoryError
from ci.__main__ import main
from ci.host import engine, images, toolchains
from ci.wheel import audit, build, kernels, torch_builds
from ci.wheel.sources import Sources

TWO_PAIRS = ["build", "cu118-torch21", "cu121-torch21", "--python=3.11", "--image=pypa"]


@pytest.fixture
def factory(tmp_path, monkeypatch, sources):
    state = SimpleNamespace(built=[], failures={}, rejected=set(), sources=sources)
    wheelhouse = tmp_path / "wheelhouse"

    def run_cibuildwheel(shop, container, files, target, output):
        (output / target.filename(sources.version)).write_text(target.label)
        if target.label in state.failures:
            raise state.failures[target.label]
        state.built.append(target.label)

    def check(path, target, *_):
        if target.label in state.rejected:
            raise FactoryError("fails the audit")

    monkeypatch.setenv("FUSEDOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Sources, "read", lambda root: state.sources)
    monkeypatch.setattr(engine, "find", lambda *_, **__: engine.Engine("podman"))
    monkeypatch.setattr(images, "_pull", lambda *_: "image")
    monkeypatch.setattr(torch_builds, "_minors_offered", lambda python: {"2.1"})
    monkeypatch.setattr(toolchains, "cuobjdump", lambda *_: None)
    monkeypatch.setattr(build.Builder, "_provision", lambda *_: {})
    monkeypatch.setattr(build, "_run_cibuildwheel", run_cibuildwheel)
    monkeypatch.setattr(audit, "check", check)
    state.run = lambda *arguments: main([*arguments, f"--wheelhouse={wheelhouse}"])
    state.delivered = lambda: {path.read_text() for path in wheelhouse.glob("*.*")}
    state.log = lambda label: (wheelhouse / f"logs/build/{label}.log").read_text()
    return state


def edited(sources, name):
    return Sources({**sources.files, name: b"edited"})


@pytest.mark.parametrize("error", [FactoryError("nvcc crashed"), BadZipFile("cut short")])
def test_a_failed_row_does_not_stop_the_others(factory, capsys, error):
    factory.failures["cu118-torch21-cp311"] = error
    assert factory.run(*TWO_PAIRS) == 1
    assert factory.delivered() == {"fusedopt-cp311", "cu121-torch21-cp311"}
    assert str(error) in factory.log("cu118-torch21-cp311")
    assert "cu118-torch21-cp311.log" in capsys.readouterr().err


def test_an_interrupted_run_resumes(factory):
    factory.failures["cu118-torch21-cp311"] = KeyboardInterrupt()
    assert factory.run(*TWO_PAIRS) == 130
    assert factory.delivered() == {"fusedopt-cp311"}
    factory.failures.clear()
    assert factory.run(*TWO_PAIRS) == 0
    assert factory.built == ["fusedopt-cp311", "cu118-torch21-cp311", "cu121-torch21-cp311"]


def test_a_wheel_that_fails_the_audit_leaves_neither_itself_nor_its_forerunner(factory):
    assert factory.run(*TWO_PAIRS) == 0
    factory.sources = edited(factory.sources, "csrc/binding/module.cpp")
    factory.rejected.add("fusedopt-cp311")
    assert factory.run(*TWO_PAIRS) == 1
    assert factory.delivered() == {"cu118-torch21-cp311", "cu121-torch21-cp311"}


@pytest.mark.parametrize(
    ("name", "rebuilt"),
    [("python/fusedopt/__init__.py", 1), ("csrc/cuda/new.cuh", 3), ("docs/wheels.md", 0)],
)
def test_an_edit_rebuilds_only_the_wheels_that_it_reaches(factory, name, rebuilt):
    factory.run(*TWO_PAIRS)
    factory.built.clear()
    factory.sources = edited(factory.sources, name)
    assert factory.run(*TWO_PAIRS) == 0
    assert len(factory.built) == rebuilt


def test_kernels_depend_on_their_own_sources_and_toolkit(shipped, sources):
    first, second = shipped.toolkits[:2]
    recipe = kernels.recipe(sources, first)
    assert kernels.recipe(edited(sources, "csrc/binding/module.cpp"), first) == recipe
    assert kernels.recipe(edited(sources, "csrc/any_layer/new.h"), first) != recipe
    assert kernels.recipe(edited(sources, "cmake/cuda.cmake"), first) != recipe
    assert kernels.recipe(sources, second) != recipe


def test_a_python_that_torch_lacks_stops_the_run_before_any_build(factory, capsys):
    assert factory.run("build", "cu118-torch22", "--python=3.12") == 1
    assert "2.2 > pythons: pip finds no torch 2.2 for Python 3.12" in capsys.readouterr().err
    assert factory.built == []


@pytest.mark.parametrize(("answers", "status"), [({"3.9": {"2.1"}}, 1), ({}, 0)])
def test_a_python_with_no_torch_at_all_is_told_from_being_offline(
    factory, monkeypatch, answers, status
):
    monkeypatch.setattr(torch_builds, "_minors_offered", answers.get)
    assert factory.run(*TWO_PAIRS) == status
    assert bool(factory.built) == (status == 0)


@pytest.mark.parametrize(
    ("flag", "line"),
    [("--list", "fusedopt-cu121-torch21  2.1"), ("--dry-run", "compile with CUDA 11.8 and gcc")],
)
def test_looking_changes_nothing(factory, tmp_path, capsys, flag, line):
    assert factory.run(*TWO_PAIRS, flag) == 0
    assert line in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []


def test_a_wheel_for_another_processor_replaces_none_of_this_ones(factory):
    for arch in ("x86-64", "ARM64"):
        assert (
            factory.run("build", "fusedopt", "--python=3.11", "--image=pypa", "--arch", arch) == 0
        )
    assert factory.delivered() == {"fusedopt-cp311", "fusedopt-cp311-aarch64"}
