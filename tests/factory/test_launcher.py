"""The script ci/factory, with a stand-in for Python."""

import os
import subprocess

from ci import ROOT

PYTHON = """#!/bin/sh
echo "$1 $2 with $PYTHONPATH, not $CALLER_PYTHONPATH" >>calls
if [ "$2" = venv ]; then mkdir -p "$4/bin" && cp "$0" "$4/bin/python"; fi
"""


def test_the_environment_is_set_up_once_and_apart_from_the_callers_packages(tmp_path):
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)
    settings = {"PYTHON": "./python", "FUSEDOPT_CACHE": "cache", "PYTHONPATH": "modules"}
    for _ in range(2):
        subprocess.run([ROOT / "ci/factory"], env=os.environ | settings, cwd=tmp_path, check=True)
    _, *calls = (tmp_path / "calls").read_text().splitlines()
    starts = ["-m venv", "-m pip", "-P -m", "-P -m"]
    assert calls == [f"{start} with {ROOT}, not modules" for start in starts]
