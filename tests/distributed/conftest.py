"""A test with a parameter named `world` runs on that many ranks, in place of pytest's process."""

import inspect

import pytest

from distributed.ranks import Ranks

pytest.importorskip("torch", minversion="2.11", reason="these tests use FSDP2 as of torch 2.11")


@pytest.fixture(scope="module", autouse=True)
def ranks():
    """New ones for each file, since under xdist it is chance which files came before."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        ranks = Ranks()
        yield ranks
        ranks.stop()


def pytest_pyfunc_call(pyfuncitem):
    test, values = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: values[name] for name in inspect.signature(test).parameters}
    if "world" not in arguments:
        return None
    values["ranks"].run(arguments["world"], test, **arguments)
    return True
