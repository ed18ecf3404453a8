"""DDP, ZeroRedundancyOptimizer and FSDP1, whose parameters are plain tensors."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import fusedopt
from distributed.placed import unchanged
from distributed.resuming import assert_resumes_exactly
from distributed.transformer import (
    MAX_GRAD_NORM,
    OPTIMIZERS,
    Transformer,
    assert_same_run,
    batch,
    each_optimizer,
    own_share,
    train,
)

each_flattening = pytest.mark.parametrize("use_orig_params", [False, True])


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp1(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def trained_alone(make_optimizer):
    model = Transformer()
    return train(model, make_optimizer(model.parameters()))


def assert_same_weights(model, reference):
    weights = list(model.parameters())
    torch.testing.assert_close(weights, reference.master_params(), rtol=0, atol=1e-5)


def assert_refuses(model, optimizer, cause):
    model(batch(0, own_share())).backward()
    with unchanged(optimizer), pytest.raises(RuntimeError, match=cause):
        optimizer.step()


@each_optimizer
@pytest.mark.parametrize("world", [2])
def test_ddp(world, name):
    model = ddp(Transformer())
    optimizer = train(model, OPTIMIZERS[name](model.parameters()), share=own_share())
    assert_same_run(optimizer, trained_alone(OPTIMIZERS[name]))


@each_optimizer
@pytest.mark.parametrize("world", [2, 3, 4])
def test_ddp_replicas_stay_identical_under_stochastic_rounding(world, name):
    def weights_after_training(stochastic):
        model = ddp(Transformer().bfloat16())
        torch.manual_seed(dist.get_rank())  # As training scripts do, for their dropout.
        optimizer = OPTIMIZERS[name](model.parameters(), stochastic_rounding=stochastic)
        train(model, optimizer, share=own_share())
        return torch.nn.utils.parameters_to_vector(model.parameters()).view(torch.int16)

    ours, replicas = weights_after_training(True), [None] * world
    dist.all_gather_object(replicas, ours)
    assert all(torch.equal(ours, replica) for replica in replicas)
    assert not torch.equal(ours, weights_after_training(False))


@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("name", ["adamw", "lamb"])
@pytest.mark.parametrize("world", [3])
def test_zero_across_a_checkpoint(world, name, bucket_view):
    recipe = partial(OPTIMIZERS[name], max_grad_norm=None)
    model = ddp(Transformer())

    def zero():
        return ZeroRedundancyOptimizer(
            model.parameters(),
            recipe.func,
            parameters_as_bucket_view=bucket_view,
            **recipe.keywords,
        )

    first = train(model, zero(), range(2), own_share())
    first.consolidate_state_dict()
    checkpoint = [first.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(checkpoint)
    second = zero()
    second.load_state_dict(*checkpoint)
    train(model, second, range(2, 4), own_share())
    assert_same_weights(model, trained_alone(recipe))


@pytest.mark.parametrize("name", ["adamw-clip", "lamb"])
@pytest.mark.parametrize("world", [1, 2])
def test_zero_clips_only_on_a_single_rank(world, name):
    model, recipe = ddp(Transformer()), OPTIMIZERS[name]
    optimizer = ZeroRedundancyOptimizer(model.parameters(), recipe.func, **recipe.keywords)
    if world == 1:
        train(model, optimizer)
        assert_same_weights(model, trained_alone(recipe))
    else:
        assert_refuses(model, optimizer, "cannot clip under ZeroRedundancyOptimizer")


@each_flattening
@pytest.mark.parametrize("world", [3])
def test_fsdp1_with_its_own_clipping(world, use_orig_params):
    model = fsdp1(Transformer(), use_orig_params=use_orig_params)
    optimizer = OPTIMIZERS["adamw-clip"](model.parameters(), max_grad_norm=None)

    @optimizer.register_step_pre_hook
    def clip(*_):
        model.clip_grad_norm_(MAX_GRAD_NORM)

    train(model, optimizer, share=own_share())
    reference = trained_alone(OPTIMIZERS["adamw-clip"])
    with FullyShardedDataParallel.summon_full_params(model):
        assert_same_weights(model, reference)


@each_flattening
@pytest.mark.parametrize("world", [2])
def test_fsdp1_refuses_norms(world, use_orig_params):
    model = fsdp1(Transformer(), use_orig_params=use_orig_params)
    assert_refuses(model, fusedopt.AdamW(model.parameters(), max_grad_norm=1), "clip_grad_norm_")
    assert_refuses(model, fusedopt.LAMB(model.parameters(), max_grad_norm=None), "fully_shard")


@each_flattening
@pytest.mark.parametrize("name", ["adamw-clip", "lamb"])
@pytest.mark.parametrize("world", [1])
def test_fsdp1_on_a_single_rank_refuses_only_merged_layers(world, name, use_orig_params):
    model = fsdp1(Transformer(), use_orig_params=use_orig_params)
    optimizer = OPTIMIZERS[name](model.parameters())
    if name == "lamb" and not use_orig_params:
        assert_refuses(model, optimizer, "has flattened it")
    else:
        train(model, optimizer)
        with FullyShardedDataParallel.summon_full_params(model):
            assert_same_weights(model, trained_alone(OPTIMIZERS[name]))


@pytest.mark.parametrize(
    "wrap",
    [ddp, fsdp1, partial(fsdp1, use_orig_params=True)],
    ids=["ddp", "fsdp1", "fsdp1-orig-params"],
)
@pytest.mark.parametrize("world", [2])
def test_bf16_master_weights_can_be_gathered_and_broadcast(world, wrap):
    def build():
        model = wrap(Transformer().bfloat16())
        return model, fusedopt.AdamW(model.parameters(), master_weights=True)

    options = {"full_state_dict": True, "broadcast_from_rank0": wrap is ddp}
    assert_resumes_exactly(build(), build(), options, partial(train, share=own_share()))
