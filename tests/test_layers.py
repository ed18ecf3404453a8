"""Each layer knows only those below it.

Kernels are built once per toolkit, which works only while they know no torch or Python.
"""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python" / "fusedopt"
KERNEL_FILES = [
    path
    for layer in ("core", "kernel", "cpu", "cuda")
    for path in (ROOT / "csrc" / layer).rglob("*.*")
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


def imports_in(folder):
    """The modules of the package, outside the folder, that its files import."""
    found = set()
    for path in (PACKAGE / folder).rglob("*.py"):
        home = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), home)
                whole = module == "fusedopt"
                found.update(f"{module}.{name.name}" if whole else module for name in node.names)
    inside = {name.partition(".")[2] for name in found if name.startswith("fusedopt.")}
    return {name for name in inside if name.split(".")[0] != folder}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("_engine", {"_compat", "_loader"}),
        ("_distributed", {"_callers", "_compat", "_engine"}),
        ("_base", {"_callers", "_compat", "_distributed", "_engine", "_host"}),
        ("_muon", {"_adam", "_base", "_distributed", "_engine"}),
        ("deepspeed", {"_base", "_compat", "_engine", "_hooks", "_loader", "_text"}),
        ("transformers", {"_base", "_compat", "_hooks"}),
    ],
)
def test_a_layer_uses_only_the_front_doors_of_those_below_it(folder, allowed):
    assert set() < imports_in(folder) <= allowed


def test_one_file_looks_at_its_callers_and_none_at_the_heap_or_other_threads():
    def users_of(pattern):
        return [path.name for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())]

    assert users_of(r"_getframe|inspect\.(stack|currentframe)") == ["_callers.py"]
    assert users_of(r"_current_frames|gc\.get_(referrers|objects)") == []
