"""Kernels are built once per toolkit, which works only while they know no torch or Python."""

import re
from pathlib import Path

import pytest

import fusedopt

ROOT = Path(__file__).parents[1]
KERNEL_FILES = [
    path for layer in ("core", "kernel", "cpu", "cuda") for path in (ROOT / "csrc" / layer).rglob("*.*")
]
FOREIGN = re.compile(r"#\s*include\s*[<\"](Python\.h|(torch|ATen|c10|pybind11|binding)/)")


def test_the_kernel_layer_includes_nothing_of_torch_or_python():
    assert KERNEL_FILES
    assert [path.name for path in KERNEL_FILES if FOREIGN.search(path.read_text())] == []
    assert FOREIGN.search((ROOT / "csrc/binding/readers/linked.cpp").read_text())


def test_only_the_linked_reader_includes_torch():
    sources = (ROOT / "csrc").rglob("*.*")
    users = [path.name for path in sources if re.search("<(torch|ATen|c10)/", path.read_text())]
    assert users == ["linked.cpp"]


def test_the_package_has_the_projects_version():
    assert f'\nversion = "{fusedopt.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="SGD"):
        _ = fusedopt.SGD
