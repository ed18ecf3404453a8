"""Builds and runs a test's own C++ program against csrc."""

import os
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[1] / "csrc"


def output_of(folder, *arguments):
    program = folder / "check"
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-I", CSRC, *arguments, "-o", program]
    try:
        subprocess.run(command, check=True)
    except FileNotFoundError:
        pytest.skip("needs a C++ compiler")
    return subprocess.run([program], capture_output=True, text=True).stdout
