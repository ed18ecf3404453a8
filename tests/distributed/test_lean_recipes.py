"""8-bit moments and the step inside backward, beside other ranks."""

import contextlib
import gc
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import fusedopt
from distributed.resuming import advance, assert_resumes_exactly, each_other_form
from distributed.transformer import (
    Transformer,
    assert_same_run,
    in_groups,
    load,
    own_share,
    sharded,
    state_of,
    train,
    whole,
)
from fusedopt._base.backward import applier, reducers
from fusedopt._base.state.formats import codes
from reference import assert_within_a_code


def build(shard=True, **options):
    model = Transformer().bfloat16()
    groups = in_groups(sharded(model) if shard else model)
    return model, fusedopt.AdamW(groups, state_dtype="int8", master_weights=True, **options)


def moments_and_weights(model, optimizer):
    """The moments now, and the weights after two more steps."""
    moments = [
        list(map(whole, codes.floats_of(optimizer.state[p]).values())) for p in model.parameters()
    ]
    advance(model, optimizer, range(2, 4))
    return moments, [whole(weight) for weight in optimizer.master_params()]


def save(folder):
    model, optimizer = build()
    advance(model, optimizer, range(2))
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    return moments_and_weights(model, optimizer)


def resume(folder, shard):
    model, optimizer = build(shard)
    load(model, optimizer, folder)
    return moments_and_weights(model, optimizer)


def test_uneven_and_empty_shards_resume_exactly_or_within_one_rounding(ranks, tmp_path):
    saved = ranks.run(3, save, tmp_path)[0]
    torch.testing.assert_close(ranks.run(3, resume, tmp_path, True)[0], saved, rtol=0, atol=0)
    for count, shard in ((2, True), (1, False)):
        moments, weights = ranks.run(count, resume, tmp_path, shard)[0]
        for (m, v), before in zip(moments, saved[0]):
            assert_within_a_code((m, v), *before)
        torch.testing.assert_close(weights, saved[1], rtol=0, atol=1e-4)


@each_other_form
@pytest.mark.parametrize("world", [2])
def test_other_forms_of_state_dict(world, options):
    assert_resumes_exactly(build(master_bits=24), build(master_bits=24), options)


@pytest.mark.parametrize("world", [2])
def test_replicas_stay_identical(world):
    model, optimizer = build(shard=False, master_bits=24, stochastic_rounding=True)
    wrapped = DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())
    train(wrapped, optimizer, share=own_share())
    for weight in optimizer.master_params():
        dist.broadcast(first := weight.clone(), 0)
        assert torch.equal(weight, first)


@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.LAMB])
@pytest.mark.parametrize("world", [3])
def test_inside_backward_under_fsdp2(world, kind):
    runs = []
    for in_backward in (True, False):
        model = sharded(Transformer())
        options = {"max_grad_norm": None, "state_dtype": "int8", "step_in_backward": in_backward}
        with mock.patch.object(applier, "BUCKET_BYTES", 1000):
            runs.append(train(model, kind(in_groups(model), **options), share=own_share()))
    assert_same_run(*runs, tolerance=0)


@pytest.mark.parametrize("world", [3])
def test_inside_backward_a_nan_in_one_shard_spares_the_whole_tensor(world):
    model = sharded(Transformer())
    spoilt, other = model.blocks[0].up.weight, model.blocks[0].down.weight

    def spoil(param):
        if dist.get_rank() == 1:
            param.grad.to_local()[0, 0] = torch.nan

    spoilt.register_post_accumulate_grad_hook(spoil)
    optimizer = fusedopt.AdamW(in_groups(model), step_in_backward=True, max_grad_norm=torch.inf)
    before = [param.to_local().clone() for param in (spoilt, other)]
    train(model, optimizer, share=own_share())
    assert torch.equal(spoilt.to_local(), before[0])
    assert not torch.equal(other.to_local(), before[1])
    assert optimizer.skipped_steps == 4


@pytest.mark.parametrize("order", list(itertools.permutations(["optimizer", "wrapper", "warm-up"])))
@pytest.mark.parametrize("world", [2])
def test_inside_backward_ddp_is_refused_before_any_update_whatever_came_first(world, order):
    model = Transformer()
    optimizer = wrapped = None
    reducers._seen.clear()
    for event in order:
        if event == "optimizer":
            optimizer = fusedopt.AdamW(model.parameters(), step_in_backward=True)
        elif event == "wrapper":
            wrapped = DistributedDataParallel(model)
            if not optimizer:
                reducers._seen.clear()  # As in a process that has made no such optimizer yet.
        elif optimizer:
            with contextlib.suppress(RuntimeError):
                train(model, optimizer, [0])
    before = [param.clone() for param in model.parameters()]
    gc.freeze()
    with pytest.raises(RuntimeError, match="before DistributedDataParallel has reduced"):
        train(wrapped, optimizer, share=own_share())
    gc.unfreeze()
    assert all(map(torch.equal, model.parameters(), before))


@pytest.mark.parametrize("world", [2])
def test_another_models_ddp_or_a_dropped_one_is_no_obstacle(world):
    model, other = Transformer(), Transformer()
    optimizer = fusedopt.AdamW(model.parameters(), step_in_backward=True)
    wrapped = DistributedDataParallel(other)
    DistributedDataParallel(model)
    assert train(model, optimizer).state
    assert wrapped.module is other
