"""The script itself, as far as it goes without a network, beside a made-up torch."""

import os
import subprocess
import sys

import pytest

from ci import ROOT

TORCH = """
from types import SimpleNamespace
__version__ = "2.11.0+cu128"
version = SimpleNamespace(cuda="12.8", hip=None)
_C = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=True)
"""


@pytest.fixture
def install(tmp_path):
    """Runs it in a project that has a package named ci of its own."""
    (tmp_path / "project/ci").mkdir(parents=True)
    (tmp_path / "project/ci/__init__.py").write_text("raise SystemExit('the wrong ci')")
    (tmp_path / "torch.py").write_text(TORCH)
    settings = {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(tmp_path),
        "FUSEDOPT_CACHE": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "UV_OFFLINE": "1",
        "UV_NO_CACHE": "1",
    }

    def run(*arguments):
        result = subprocess.run(
            [ROOT / "scripts/install", *arguments],
            cwd=tmp_path / "project",
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in result.stderr
        return result.returncode, result.stdout + result.stderr

    return run


@pytest.mark.parametrize(
    "options",
    ["--cuda 12.4 --gpu 9.0", "--cuda=cu124 --gpu SM_90", "--gpu 90 --gpu 90 --cuda 12.4.1"],
)
@pytest.mark.parametrize("python_first", [True, False])
def test_spellings_give_the_same_plan(install, tmp_path, options, python_first):
    python = tmp_path / "my python"
    python.symlink_to(sys.executable)
    words = [python, *options.split()] if python_first else [*options.split(), python]
    status, said = install(*words, "--dry-run")
    assert status == 0, said
    assert said.startswith(f"fusedopt for {python}: ")
    assert said.endswith("torch 2.11.0+cu128, CUDA 12.4 for sm_90\n")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "'' is no Python"),
        (["."], "'.' is no Python"),
        (["true"], "'true' is no Python"),
        (["--cuda", "9.0"], "'9.0' is no CUDA version"),
        (["--cuda", "535"], "'535' is no CUDA version"),
        (["--gpu", "H100"], "'H100' is no compute capability"),
        (["--cpu", "--gpu", "90"], "neither --cuda nor --gpu"),
    ],
)
def test_a_wrong_argument_is_named(install, arguments, message):
    status, said = install(*arguments)
    assert status != 0
    assert message in said


def test_a_broken_torch_is_named(install, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('no cudnn')")
    assert install() == (
        1,
        f"error: install torch first; {sys.executable} says OSError: no cudnn\n",
    )


def test_a_failed_download_leaves_nothing_but_its_log(install, tmp_path):
    status, said = install()
    assert status == 1
    assert "py-rattler" in said
    assert os.listdir(tmp_path / "cache") == ["install.log"]
