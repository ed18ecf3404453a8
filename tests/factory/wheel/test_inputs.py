"""What goes into a wheel: its files, its pyproject.toml and its build tools."""

import tomllib
from dataclasses import replace

import pytest

from ci.host import toolchains
from ci.matrix.schema import Home
from ci.wheel import project, readme
from ci.wheel.sources import Sources


def test_a_development_build_stays_out_of_the_sources(tmp_path):
    package = tmp_path / "python/fusedopt"
    package.mkdir(parents=True)
    for name in ("adam.py", "adam.pyc", ".adam.py.swp", "_linked.so", "linked.backend.json"):
        (package / name).touch()
    assert list(Sources.read(tmp_path).files) == ["python/fusedopt/adam.py"]


def test_the_description_has_no_relative_link(shipped, sources):
    text = b"[API](docs/api.md#lion) ![Speed](a.svg) [Far](https://example.org/a) [Up](#top)"
    kept = "[Far](https://example.org/a) [Up](#top)"

    def description(home):
        own = Sources({**sources.files, "README.md": text})
        return (
            readme.with_absolute_links(own, replace(shipped, home=home)).files["README.md"].decode()
        )

    url, tag = "https://example.org/repo", f"v{sources.version}"
    assert description(None) == f"API Speed {kept}"
    assert description(Home(repository=url, site=url)) == (
        f"[API]({url}/blob/{tag}/docs/api.md#lion) ![Speed]({url}/raw/{tag}/a.svg) {kept}"
    )


def test_a_pair_is_a_project_of_its_own(shipped, sources):
    (target,) = shipped.select_exactly(["cu126-torch26-cp312"])
    files = project.generate(sources, target).files
    pyproject = tomllib.loads(files["pyproject.toml"].decode())
    assert pyproject["project"]["name"] == "fusedopt-cu126-torch26"
    assert pyproject["project"]["dependencies"] == [f"fusedopt=={sources.version}", "torch==2.6.*"]
    assert pyproject["tool"]["scikit-build"]["cmake"]["define"]["FUSEDOPT_TORCH_CXX11_ABI"] == "1"
    assert "manylinux_2_28_x86_64" in pyproject["tool"]["cibuildwheel"]["repair-wheel-command"]
    assert not any(name.startswith("python/") for name in files)


@pytest.mark.parametrize("python", ["3.9", "3.10", "3.15"])
def test_each_python_gets_one_pin_of_each_build_tool(python):
    names = [pin.partition("==")[0] for pin in toolchains.python_tool_pins(python)]
    assert len(names) == len(set(names))
    assert {"auditwheel", "build", "pybind11", "scikit-build-core"} <= set(names)
