"""`--for PYTHON`, with a made-up torch in the working folder, where `python -c` finds it first."""

import sys

import pytest

from ci.__main__ import main

TORCH = """
import atexit
from types import SimpleNamespace
print("a banner", end="")
atexit.register(print, "a farewell")
__version__ = {version!r}
version = SimpleNamespace(cuda={cuda!r}, hip=None)
_C = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=True)
"""


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def plan_for(source, *more):
        (tmp_path / "torch.py").write_text(source)
        status = main(["build", "--dry-run", "--for", sys.executable, *more])
        output = capsys.readouterr()
        wheels = [line.rpartition("/")[2] for line in output.out.splitlines() if ".whl" in line]
        return output.err if status else [name.partition("-")[0] for name in wheels]

    return plan_for


@pytest.mark.parametrize(
    ("version", "cuda", "pair"),
    [
        ("2.11.0+cu128", "12.8", ["fusedopt_cu128_torch211"]),
        ("2.11.0+cpu", None, ["fusedopt_cu130_torch211"]),
        ("2.11.0a0+git1234", "12.8", []),
    ],
)
def test_the_pair_follows_the_installed_torch(plan, version, cuda, pair):
    assert plan(TORCH.format(version=version, cuda=cuda)) == ["fusedopt", *pair]


def test_a_torch_that_no_wheel_serves_is_named(plan):
    assert "torch 1.6.0 is too old" in plan(TORCH.format(version="1.6.0", cuda="10.2"))
    assert "cannot describe its torch: OSError: no cudnn" in plan("raise OSError('no cudnn')")


@pytest.mark.parametrize(
    ("python", "message"),
    [("", "'' is no program"), ("./", "'./' is no program"), ("true", "cannot describe its torch")],
)
def test_what_is_no_python_is_refused(plan, python, message):
    assert message in plan("", f"--for={python}")


def test_a_torch_on_the_callers_pythonpath_is_found(plan, tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    monkeypatch.setenv("CALLER_PYTHONPATH", str(tmp_path))
    assert "fusedopt_cu128_torch211" in plan(TORCH.format(version="2.11.0+cu128", cuda="12.8"))


def test_a_second_choice_is_not_dropped_in_silence(plan):
    assert "give nothing else" in plan("", "cu118-torch21")
