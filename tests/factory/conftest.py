"""test_* files need no network and no container. scripts/test-wheels runs the trial_* files."""

import shutil

import pytest

pytest.importorskip("rattler", reason="the factory's tests need requirements/factory.txt")

from ci import ROOT, matrix
from ci.wheel.sources import Sources


@pytest.fixture(scope="session")
def shipped():
    return matrix.load(ROOT / "matrix.yaml")


@pytest.fixture(scope="session")
def sources():
    return Sources.read(ROOT)


@pytest.fixture(scope="session")
def first_wheel(shipped):
    return shipped.select_exactly(["cu118-torch21-cp311"])[0]


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Leaves on the PATH only the shell scripts that a test adds. Each records its calls."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "chmod").symlink_to(shutil.which("chmod"))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("FUSEDOPT_ENGINE", raising=False)

    def add(name, body=""):
        calls = folder / f"{name}.calls"
        calls.touch()
        (folder / name).write_text(f'#!/bin/sh\necho "$*" >>"{calls}"\n{body}\n')
        (folder / name).chmod(0o755)
        return lambda: calls.read_text().splitlines()

    return add
