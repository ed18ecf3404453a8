"""torch.distributed.checkpoint, onto the same and other numbers of ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from distributed.resuming import advance, assert_resumes_exactly, each_other_form
from distributed.transformer import (
    OPTIMIZERS,
    Transformer,
    in_groups,
    load,
    own_share,
    sharded,
    state_of,
    train,
    whole,
)
from fusedopt.apex import FusedLAMB

RECIPES = {
    **{name: (torch.float32, make) for name, make in OPTIMIZERS.items()},
    "apex": (torch.float32, FusedLAMB),
    "bf16-master": (torch.bfloat16, partial(OPTIMIZERS["adamw"], master_weights=True)),
    "fp16-master": (torch.float16, partial(OPTIMIZERS["adamw"], master_weights=True)),
}


def build(name, shard=True):
    dtype, make = RECIPES[name]
    model = Transformer().to(dtype)
    return model, make(in_groups(sharded(model) if shard else model))


def save(name, folder):
    model, optimizer = build(name)
    advance(model, optimizer, range(2))
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    advance(model, optimizer, range(2, 4))
    return [whole(weight) for weight in optimizer.master_params()]


def resume(name, folder):
    model, optimizer = build(name, shard=dist.get_world_size() > 1)
    optimizer.param_groups[0]["lr"] = 1.0  # The checkpoint's has to replace it.
    load(model, optimizer, folder)
    advance(model, optimizer, range(2, 4))
    return [whole(weight) for weight in optimizer.master_params()]


@pytest.mark.parametrize("name", RECIPES)
def test_saved_on_two_ranks_continues_on_one_two_and_three(ranks, tmp_path, name):
    uninterrupted = ranks.run(2, save, name, tmp_path)[0]
    for count in (1, 2, 3):
        tolerance = 0 if count == 2 or "master" in name else 1e-5
        for weights in ranks.run(count, resume, name, tmp_path):
            torch.testing.assert_close(weights, uninterrupted, rtol=0, atol=tolerance)


@each_other_form
@pytest.mark.parametrize("name", ["lamb", "bf16-master"])
@pytest.mark.parametrize("world", [2])
def test_other_forms_of_state_dict(world, name, options):
    assert_resumes_exactly(build(name), build(name), options)


@pytest.mark.parametrize("world", [2])
def test_continues_from_torchs_adamw(world, tmp_path):
    theirs, (model, optimizer) = sharded(Transformer()), build("adamw")
    reference = train(theirs, torch.optim.AdamW(in_groups(theirs), lr=3e-3), range(2), own_share())
    dcp.save(state_of(theirs, reference), checkpoint_id=tmp_path)
    load(model, optimizer, tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    advance(theirs, reference, range(2, 4))
    advance(model, optimizer, range(2, 4))
    ours, expected = ([whole(param) for param in each.parameters()] for each in (model, theirs))
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)
