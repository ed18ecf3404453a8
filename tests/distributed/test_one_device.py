"""What one GPU can show: FSDP2 over NCCL on one rank, and two gloo ranks that share the device."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import fusedopt
from distributed.placed import Twins, all_reduces_in, unchanged, unevenly_summed
from distributed.transformer import (
    OPTIMIZERS,
    Transformer,
    assert_same_run,
    batch,
    each_optimizer,
    in_groups,
    load,
    sharded,
    state_of,
    train,
)
from fusedopt._base.backward import applier
from fusedopt._base.backward.parking import parker
from optimizers.memory import late_link
from runs import warnings_about


@pytest.fixture(scope="module")
def mesh(device):
    """On the CPU, these tests check themselves."""
    if device == "cuda":
        torch.cuda.set_device(0)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


@contextmanager
def no_host_sync(device):
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def trained(model, name, device, **options):
    return train(model, OPTIMIZERS[name](in_groups(model), **options), device=device)


@each_optimizer
def test_one_rank_equals_no_sharding(mesh, device, name):
    optimizer = trained(sharded(Transformer().to(device), mesh), name, device)
    assert_same_run(optimizer, trained(Transformer().to(device), name, device))


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_master_weights(mesh, device, name, dtype):
    layouts = [(shape, mesh, [Shard(0)]) for shape in [(300, 257), (1,), (77,)]]
    make = partial(OPTIMIZERS[name], master_weights=True)
    Twins(layouts, make, dtype, device).train().assert_equal()


@each_optimizer
def test_offloaded_shards(mesh, device, name):
    policy = CPUOffloadPolicy(pin_memory=device == "cuda")
    model = sharded(Transformer().to(device), mesh, offload_policy=policy)
    optimizer = trained(model, name, device)
    assert all(
        entry[optimizer._rule.moments[0].key].to_local().is_cpu
        for entry in optimizer.state.values()
    )
    # Not through the mesh, whose collectives cannot reach the CPU.
    shards = [weight.to_local() for weight in optimizer.master_params()]
    wholes = trained(Transformer().to(device), name, device).master_params()
    torch.testing.assert_close(shards, wholes, rtol=0, atol=1e-5, check_device=False)


@pytest.mark.parametrize("offloads", [False, True])
def test_float32_weights_and_their_averages(mesh, device, offloads):
    policy = {"offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda")} if offloads else {}
    model = sharded(Transformer().to(device, torch.bfloat16), mesh, **policy)
    optimizer = fusedopt.AdamW(model.parameters(), lr=0.1, master_weights=True, ema_decay=0.9)
    plain, tokens = Transformer(), batch(0, device=device)
    fusedopt.load_float32_state_dict(model, optimizer, plain.state_dict())
    exported = fusedopt.float32_state_dict(model, optimizer)
    torch.testing.assert_close(exported, plain.state_dict(), rtol=0, atol=0)

    train(model, optimizer, device=device)
    plain.load_state_dict(fusedopt.float32_state_dict(model, optimizer, average=True))
    with torch.no_grad():
        own, expected = model(tokens), plain.to(device, torch.bfloat16)(tokens)
        with optimizer.ema_weights():
            averaged = model(tokens)
        assert abs(averaged - expected) < 0.01 < abs(averaged - own)
        assert model(tokens) == own


@pytest.mark.gpu
@pytest.mark.parametrize("hazard", ["offload", "all_reduce_hook"])
def test_inside_backward_no_gradient_is_read_too_early_or_too_late(mesh, device, hazard):
    """The GPU is kept far behind the host, as a large model keeps it."""
    if device == "cpu":
        pytest.skip("only a GPU runs behind its host")

    def run(**options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(6)))
        policy = {"offload_policy": CPUOffloadPolicy()} if hazard == "offload" else {}
        for layer in model.cuda():
            fully_shard(layer, mesh=mesh, **policy)
            layer.register_full_backward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
            if hazard == "all_reduce_hook":
                layer.set_all_reduce_hook(lambda _: torch.cuda._sleep(100_000_000), stream=side)
        fully_shard(model, mesh=mesh, **policy)
        optimizer = fusedopt.AdamW(model.parameters(), **options)
        for rows in torch.randn(3, 256, 2048, device="cuda", requires_grad=True):
            model(rows).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [param.to_local() for param in model.parameters()]

    side = torch.cuda.Stream()
    with mock.patch.object(applier, "BUCKET_BYTES", 1):
        torch.testing.assert_close(run(step_in_backward=True), run(), rtol=0, atol=0)


@pytest.mark.gpu
def test_offloaded_sums_go_by_the_backends_that_a_group_really_has(mesh, device, monkeypatch):
    """torch 2.6 and 2.7 describe an NCCL subgroup like this."""
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cpu:gloo,cuda:nccl")
    test_offloaded_shards(mesh, device, "lamb")


@pytest.mark.parametrize("in_backward", [False, True])
def test_shards_of_gradients_are_parked(mesh, device, monkeypatch, in_backward):
    def run(**options):
        model = sharded(Transformer().to(device), mesh)
        limit = None if in_backward else 0.1
        optimizer = fusedopt.AdamW(in_groups(model), max_grad_norm=limit, **options)
        for step in range(3):
            with optimizer.accumulating():
                model(batch(step, device=device)).backward()
                model(batch(step + 10, device=device)).backward()
            if options:
                assert all(map(optimizer._follower._parker._garage.parked, model.parameters()))
            train(model, optimizer, [step + 20], device=device)
        return optimizer

    if device == "cpu":
        monkeypatch.setattr(parker, "Link", late_link.with_fresh_counts())
    assert_same_run(run(grad_device="cpu", step_in_backward=in_backward), run(), tolerance=0)


def test_under_ddp_nothing_is_parked_and_it_warns_once(mesh, device, monkeypatch):
    def run(**options):
        model = DistributedDataParallel(Transformer().to(device))
        return train(model, fusedopt.AdamW(in_groups(model), **options), device=device)

    if device == "cpu":
        monkeypatch.setattr(parker, "Link", late_link.with_fresh_counts())
    with warnings_about("no effect under DistributedDataParallel") as seen:
        assert_same_run(run(grad_device="cpu"), run(), tolerance=0)
    assert len(seen) == 1


def test_checkpoint_continues_bit_for_bit(mesh, device, tmp_path):
    first, second = (sharded(Transformer().to(device, torch.bfloat16), mesh) for _ in range(2))
    saver = trained(first, "lamb", device, master_weights=True)
    loader = OPTIMIZERS["lamb"](in_groups(second), master_weights=True)
    dcp.save(state_of(first, saver), checkpoint_id=tmp_path)
    load(second, loader, tmp_path)
    first(batch(4, device=device)).backward()
    for param, twin in zip(first.parameters(), second.parameters(), strict=True):
        twin.grad = param.grad
    saver.step()
    loader.step()
    assert_same_run(loader, saver, tolerance=0)


@pytest.mark.parametrize(("name", "collectives"), [("adamw", 1), ("adamw-clip", 1), ("lamb", 2)])
def test_step_does_not_wait_for_the_device(mesh, device, name, collectives):
    model = sharded(Transformer().to(device), mesh)
    optimizer = trained(model, name, device, amp_scaling=True)
    model(batch(0, device=device)).backward()
    optimizer.grad_scale, optimizer.found_inf = torch.ones(2, device=device)
    with unchanged(optimizer), no_host_sync(device):
        assert all_reduces_in(optimizer.step) == collectives
    del optimizer.grad_scale, optimizer.found_inf
    with no_host_sync(device):
        optimizer.step()
    assert {entry["step"].item() for entry in optimizer.state.values()} == {5}


@pytest.mark.parametrize("world", [2])
def test_two_ranks_on_one_device(world, device):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    layouts = [
        ((1001, 300), mesh, [Shard(0)]),
        ((1, 5), mesh, [Shard(0)]),
        ((4, 7), mesh, [Shard(1)]),
        ((9,), None, None),
        ((6,), mesh, [Replicate()]),
    ]
    for make in OPTIMIZERS.values():
        twins = Twins(layouts, make, device=device).train()
        twins.draw_gradients()
        twins.params[-1].grad = unevenly_summed(twins.wholes[-1].grad, mesh)
        twins.step()
        twins.assert_equal()

    if dist.get_rank() == 1:
        twins.params[0].grad.to_local()[0] = torch.inf
    with unchanged(twins.optimizer):
        twins.optimizer.step()


@pytest.mark.parametrize("state_device", [None, "cpu"])
def test_lean_state_inside_backward_resumes_and_is_saved_from_the_host(
    mesh, device, state_device, tmp_path
):
    def build(**options):
        model = sharded(Transformer().to(device, torch.bfloat16), mesh)
        lean = {"state_dtype": "int8", "master_weights": True, **options}
        return model, OPTIMIZERS["adamw"](in_groups(model), **lean)

    options = {"step_in_backward": True, "state_device": state_device}
    plain, first, second = build(), build(**options), build(**options)
    train(*plain, device=device)
    train(*first, range(2), device=device)
    entries = state_of(*first)["optim_state_dict"]["state"].values()
    arrays = [value for entry in entries for value in entry.values() if hasattr(value, "to_local")]
    assert {array.to_local().device.type for array in arrays} == {"cpu"}
    dcp.save(state_of(*first), checkpoint_id=tmp_path)
    load(*second, tmp_path)
    assert_same_run(train(*second, range(2, 4), device=device), plain[1], tolerance=0)
