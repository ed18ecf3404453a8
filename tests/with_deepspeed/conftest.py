import contextlib
import importlib.util
import sys
from unittest import mock

import pytest
import torch

import fusedopt.deepspeed
from fusedopt._compat import RELEASE
from fusedopt.deepspeed._contracts import CONTRACTS
from with_deepspeed.environment import Environment, before


def _assert_close(actual, expected, rtol=1.3e-6, atol=1e-5, check_dtype=True):
    """As much of torch.testing.assert_close as these tests use."""
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        actual, expected = list(actual.values()), [expected[key] for key in actual]
    if isinstance(actual, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            _assert_close(*pair, rtol, atol, check_dtype)
        return
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype or not check_dtype
    assert torch.allclose(actual.double(), expected.double(), rtol, atol)


if RELEASE < (1, 13):  # It is missing there, or also compares strides.
    torch.testing.assert_close = _assert_close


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

    # So that status() still says to other tests that the hook is off.
    sys.meta_path[:] = [
        finder
        for finder in sys.meta_path
        if finder in finders or not type(finder).__module__.startswith("fusedopt")
    ]
    return deepspeed.ops


class _Classes(dict):
    def __missing__(self, name):
        pytest.skip(f"this DeepSpeed has no {name}")


@pytest.fixture(scope="module")
def classes(ops):
    """DeepSpeed's optimizers by name. Asking for one that came later skips the test."""
    modules = {c.optimizer: sys.modules.get(f"deepspeed.{c.caller}") for c in CONTRACTS}
    # A constructor for the CPU takes a second to learn the vendor, only for a warning.
    quick = mock.patch("cpuinfo.cpuinfo.get_cpu_info_json", return_value='{"vendor_id_raw": ""}')
    if before("0.6.6"):  # These do not ask, and come without that package.
        quick = contextlib.nullcontext()
    # In old releases FusedAdam and FusedLion need a GPU, but only for a flag that no op reads.
    with quick, mock.patch.object(torch.cuda, "IntTensor", torch.IntTensor):
        yield _Classes({name: getattr(m, name) for name, m in modules.items() if name and m})


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def hooked(environment):
    environment.hook("enable")
    return environment
