import inspect
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt._engine import update


@pytest.mark.parametrize("world", [1, 2])
def test_lamb_asks_for_the_whole_gpu_only_where_no_collective_can_be_waiting(world):
    """Its parameters are plain, as under DDP, where the step itself has no collective."""
    param = torch.ones(5)
    param.grad = torch.ones(5)
    with mock.patch.object(update, "Part", wraps=update.Part) as part:
        fusedopt.LAMB([param]).step()
    arguments = inspect.signature(update.Part).bind(*part.call_args.args).arguments
    assert arguments["exclusive"] == (world == 1)
