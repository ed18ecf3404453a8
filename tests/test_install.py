"""Installs from source as a user would, outside the checkout and beside an existing torch."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
BUILD_TOOLS = "ar as c++ cc g++ gcc ld make nm ranlib sh strip uname"

pytestmark = [
    pytest.mark.slow,  # Each compiles the kernels from nothing, which is what it is there to try.
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
]


def run(*command, cwd, path):
    ours = ("FUSEDOPT_", "CUDA", "PYTHONPATH")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
    environment.update(PATH=str(path), FUSEDOPT_CUDA_ARCHS="80")
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def new_environment(folder, with_pip=True):
    """One that has this torch and what it needs, but not this fusedopt."""
    venv.create(folder, with_pip=with_pip, symlinks=True)
    (site_packages,) = folder.glob("lib/python*/site-packages")
    for source in map(Path, sys.path):
        for item in (
            source.iterdir() if source.name.endswith("-packages") and source.is_dir() else []
        ):
            target = site_packages / item.name
            if not (
                item.name.startswith(("fusedopt", "pip"))
                or item.suffix == ".pth"
                or target.exists()
            ):
                target.symlink_to(item)
    return folder / "bin" / "python"


def checked_backend(python, folder):
    output = run(python, "-m", "fusedopt.info", "--json", cwd=folder, path=python.parent)
    script = (
        "import torch, fusedopt; p = torch.ones(3); p.grad = p.clone();"
        "fusedopt.Adam([p], lr=0.25).step(); print(torch.__version__, round(p.sum().item(), 4))"
    )
    assert f"{torch.__version__} 2.25" in run(python, "-c", script, cwd=folder, path=python.parent)
    return json.JSONDecoder().raw_decode(output)[0]["backends"][0]


def test_from_the_sdist_without_nvcc(tmp_path):
    hook = f"from scikit_build_core.build import build_sdist; build_sdist({str(tmp_path)!r})"
    run(sys.executable, "-c", hook, cwd=ROOT, path=os.environ["PATH"])
    (sdist,) = tmp_path.glob("*.tar.gz")
    tools = tmp_path / "tools"
    tools.mkdir()
    for tool in filter(None, map(shutil.which, BUILD_TOOLS.split())):
        (tools / Path(tool).name).symlink_to(tool)
    python = new_environment(tmp_path / "venv")
    log = run(python, "-m", "pip", "install", "-v", sdist, cwd=tmp_path, path=tools)
    assert "CPU kernels alone" in " ".join(log.split())
    assert "Successfully installed fusedopt-" in log
    assert "Uninstalling" not in log
    assert checked_backend(python, tmp_path)["cuda"] is None


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_wheel_built_from_git_with_nvcc(tmp_path):
    python = new_environment(tmp_path / "venv")
    source = f"git+file://{ROOT}"
    options = ["--no-deps", f"--config-settings=build-dir={tmp_path / 'with space'}"]
    run(python, "-m", "pip", "wheel", *options, source, cwd=tmp_path, path=os.environ["PATH"])
    (wheel,) = tmp_path.glob("*.whl")
    log = run(python, "-m", "pip", "install", wheel, cwd=tmp_path, path=python.parent)
    assert "Uninstalling" not in log
    assert checked_backend(python, tmp_path)["archs"] == ["sm_80"]


def test_the_installer_needs_neither_a_compiler_nor_pip(tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for tool in ("dirname", "tail", "uname"):
        (tools / tool).symlink_to(shutil.which(tool))
    python = new_environment(tmp_path / "my venv", with_pip=False)
    (site_packages,) = python.parents[1].glob("lib/python*/site-packages")
    before = set(os.listdir(site_packages))
    log = run(ROOT / "scripts/install", python, cwd=tmp_path, path=tools)
    assert "a real step passed" in log
    assert all(name.startswith("fusedopt") for name in before ^ set(os.listdir(site_packages)))
    backend = checked_backend(python, tmp_path)
    assert (backend["name"], backend["compiler"]) == ("linked", "GNU 11.4.0")
