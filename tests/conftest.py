import pytest
import torch
from hypothesis import HealthCheck, settings

from fusedopt._compat import RELEASE

# Seeded. But Hypothesis also draws on the constants in whichever of our modules have been imported,
# so a property has to hold for every example, and not only for those seen so far.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, rather than skip, if there is no GPU"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_torch(major, minor): uses what older torch lacks")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs_torch"):
        if mark.args > RELEASE:
            pytest.skip("needs torch {}.{}".format(*mark.args))


def pytest_collection_modifyitems(config, items):
    if torch.cuda.is_available():
        return
    if config.getoption("--require-gpu"):
        raise pytest.UsageError("--require-gpu was given, but torch sees no GPU")
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
