import importlib.util
import sys

import pytest

import fusedopt.deepspeed
from with_deepspeed.environment import Environment


@pytest.fixture(scope="session")
def _deepspeed_installed():
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs the packages in requirements/deepspeed.txt")


@pytest.fixture(scope="session")
def ops(_deepspeed_installed):
    """`deepspeed.ops`, served in this process."""
    finders = list(sys.meta_path)
    fusedopt.deepspeed.enable()
    import deepspeed

    sys.meta_path[:] = [
        finder
        for finder in sys.meta_path
        if finder in finders or not type(finder).__module__.startswith("fusedopt")
    ]
    return deepspeed.ops


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def hooked(environment):
    environment.hook("enable")
    return environment
