"""Whole training runs under FSDP2 and tensor parallelism, against a single process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from distributed.placed import unchanged
from distributed.transformer import (
    MAX_GRAD_NORM,
    OPTIMIZERS,
    Transformer,
    assert_same_run,
    batch,
    each_optimizer,
    in_groups,
    own_share,
    sharded,
    train,
    whole,
)
from fusedopt.apex import FusedLAMB


def assert_trains_as_one_process(model, name, share):
    single = Transformer()
    reference = train(single, OPTIMIZERS[name](in_groups(single)))
    optimizer = train(model, OPTIMIZERS[name](in_groups(model)), share=share)
    assert_same_run(optimizer, reference)
    assert name == "adamw" or optimizer.grad_norm > MAX_GRAD_NORM
    for param in model.parameters():
        for moment in map(optimizer.state[param].get, optimizer._rule.keys):
            assert getattr(moment, "placements", None) == getattr(param, "placements", None)


def with_parallel_mlps(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


@each_optimizer
@pytest.mark.parametrize("world", [2, 3, 4])
def test_fsdp2(world, name):
    model = sharded(Transformer())
    assert model.blocks[0].gain.to_local().numel() == (dist.get_rank() == 0)
    assert_trains_as_one_process(model, name, own_share())


@pytest.mark.parametrize("world", [4])
def test_shards_with_replicas(world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_trains_as_one_process(sharded(Transformer(), mesh), "lamb", own_share())


@pytest.mark.parametrize("world", [2])
def test_tensor_parallel_among_plain_parameters(world):
    model = with_parallel_mlps(Transformer(), init_device_mesh("cpu", (world,)))
    assert {isinstance(param, DTensor) for param in model.parameters()} == {True, False}
    assert_trains_as_one_process(model, "lamb", (0, 1))


@pytest.mark.parametrize("world", [4])
def test_fsdp2_over_tensor_parallel(world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = sharded(with_parallel_mlps(Transformer(), mesh["tensor"]), mesh["data"])
    assert {param.device_mesh.ndim for param in model.parameters()} == {1, 2}
    assert_trains_as_one_process(model, "lamb", (mesh["data"].get_local_rank(), 2))


@pytest.mark.parametrize("world", [2])
def test_sequence_parallel(world):
    mesh, model = init_device_mesh("cpu", (world,)), Transformer()
    for block in model.blocks:
        block.mlp_norm.register_forward_pre_hook(
            lambda _, inputs: DTensor.from_local(inputs[0], mesh).redistribute(mesh, [Shard(1)])
        )
        parallelize_module(block, mesh, {"mlp_norm": SequenceParallel()})
    with_parallel_mlps(model, mesh)(batch(0)).backward()
    assert model.blocks[0].mlp_norm.weight.grad.placements[0].is_partial()
    model.zero_grad()
    assert_trains_as_one_process(model, "lamb", (0, 1))


@pytest.mark.parametrize("world", [2])
def test_cpu_offload(world):
    model = sharded(Transformer(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert_trains_as_one_process(model, "lamb", own_share())


@pytest.mark.parametrize("world", [3])
def test_clipping_equals_torch(world):
    ours, theirs = sharded(Transformer()), sharded(Transformer())
    train(ours, OPTIMIZERS["adamw-clip"](ours.parameters()), share=own_share())
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=3e-3, eps=1e-3)

    @optimizer.register_step_pre_hook
    def clip(*_):
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), MAX_GRAD_NORM)

    train(theirs, optimizer, share=own_share())
    for param, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(whole(param), whole(twin), rtol=0, atol=1e-5)


@pytest.mark.parametrize("amp_scaling", [False, True])
@pytest.mark.parametrize("world", [2])
def test_grad_scaler_skips_everywhere_and_goes_on(world, amp_scaling):
    single, model = Transformer(), sharded(Transformer())
    reference = train(single, OPTIMIZERS["lamb"](single.parameters()), steps=[0, 2])
    optimizer = OPTIMIZERS["lamb"](model.parameters(), amp_scaling=amp_scaling)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(3):
        scaler.scale(model(batch(step, own_share()))).backward()
        if step == 1:
            if dist.get_rank() == 1:
                model.head.bias.grad.to_local()[0] = torch.inf
            with unchanged(optimizer):
                scaler.step(optimizer)
        else:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 512
    assert_same_run(optimizer, reference)


@pytest.mark.parametrize("world", [2])
def test_apex_lamb(world):
    single, model = Transformer(), sharded(Transformer())
    reference = train(single, FusedLAMB(single.parameters()))
    optimizer = train(model, FusedLAMB(model.parameters()), share=own_share())
    assert_same_run(optimizer, reference)
