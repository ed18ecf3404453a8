"""What the tests of sharded checkpoints share, whatever the format of the state."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from distributed.placed import spread_like
from distributed.transformer import assert_same_run, own_share, state_of, train

each_other_form = pytest.mark.parametrize(
    "options",
    [
        {"full_state_dict": True},
        {"full_state_dict": True, "broadcast_from_rank0": True},
        {"flatten_optimizer_state_dict": True},
    ],
    ids="+".join,
)


def advance(model, optimizer, steps):
    """16-bit gradients depend on how the batch is split, so those runs get made-up ones."""
    if model.head.weight.dtype == torch.float32:
        train(model, optimizer, steps, own_share())
        return
    for step in steps:
        torch.manual_seed(step)
        for param in model.parameters():
            param.grad = spread_like(torch.randn(param.shape).to(param.dtype), param)
        optimizer.step()
        optimizer.zero_grad()


def assert_resumes_exactly(first, second, options, advance=advance):
    """Each is a model with its optimizer. The second goes on from the first's state dict."""
    advance(*first, range(2))
    weights, state = state_of(*first, **options).values()
    if options.get("broadcast_from_rank0") and dist.get_rank() != 0:
        weights, state = {}, {}
    set_model_state_dict(second[0], weights, options=StateDictOptions(**options))
    set_optimizer_state_dict(*second, state, options=StateDictOptions(**options))
    advance(*first, range(2, 4))
    advance(*second, range(2, 4))
    assert_same_run(second[1], first[1], tolerance=0)
