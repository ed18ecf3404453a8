"""A bundle has the backends. This one leaves torch out, which takes minutes to bundle."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fusedopt._loader.backends import find_backends
from fusedopt._pyinstaller import hook_folders

PROGRAM = """
from importlib.util import find_spec
from fusedopt._loader.backends import find_backends
from fusedopt._loader.catalog import read_catalog

assert read_catalog().pairs
print(*sorted(each.name for each in find_backends() if find_spec(each.module)))
"""


def test_the_entry_point_names_the_folder_of_the_hook():
    settings = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    assert f'pyinstaller40]\nhook-dirs = "{hook_folders.__module__}:hook_folders"' in settings
    assert Path(*hook_folders(), "hook-fusedopt.py").exists()


def test_a_bundle_finds_every_installed_backend(tmp_path):
    pytest.importorskip("PyInstaller")
    (tmp_path / "app.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "PyInstaller", "--additional-hooks-dir", *hook_folders()]
    command += [f"--exclude-module={name}" for name in ("torch", "transformers", "deepspeed")]
    cache = {"PYINSTALLER_CONFIG_DIR": str(tmp_path / "cache")}
    subprocess.run([*command, "app.py"], cwd=tmp_path, env={**os.environ, **cache}, check=True)
    names = subprocess.check_output(tmp_path / "dist/app/app", env={}, text=True).split()
    assert names == sorted(backend.name for backend in find_backends())
    assert names
