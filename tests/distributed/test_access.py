"""State and float32 weights under FSDP2, tensor parallelism and the other wrappers."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fusedopt
from distributed.placed import unchanged
from distributed.transformer import Transformer, batch, own_share, sharded, train, whole
from runs import assert_same


def tied():
    model = Transformer()
    model.head.weight = model.embedding.weight
    model.blocks[0].up.bias.requires_grad_(False)
    model.register_buffer("table", torch.randn(3))
    return model


def offloaded(model):
    return sharded(model, offload_policy=CPUOffloadPolicy(pin_memory=False))


def in_two_dimensions(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    for block in model.blocks:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, mesh["tensor"], plan)
    return sharded(model, mesh["data"])


def with_masters(model, **options):
    return fusedopt.AdamW(model.parameters(), master_weights=True, **options)


@pytest.mark.parametrize(
    ("world", "wrap"),
    [(2, sharded), (2, offloaded), (2, DistributedDataParallel), (4, in_two_dimensions)],
)
def test_whole_float32_weights_go_in_and_come_out_on_every_rank(world, wrap):
    model = wrap(tied().bfloat16())
    optimizer = with_masters(model)
    weights = dict(zip(model.state_dict(), tied().state_dict().values(), strict=True))
    for name, value in weights.items():
        if name.endswith(("table", "0.up.bias")):
            value.copy_(value.bfloat16() * 2)
    fusedopt.load_float32_state_dict(model, optimizer, weights)
    exported = fusedopt.float32_state_dict(model, optimizer)
    assert {type(value) for value in exported.values()} == {torch.Tensor}
    assert_same(exported, weights)

    train(model, optimizer, steps=[0], share=own_share())
    with torch.no_grad():
        model(batch(0))  # FSDP2 leaves the outermost weights gathered.
    exported = fusedopt.float32_state_dict(model, optimizer)
    names = [name for name, _ in model.named_parameters()]
    assert_same([exported[name] for name in names], list(map(whole, optimizer.master_params())))


@pytest.mark.parametrize("world", [2])
def test_a_load_takes_shards_and_reaches_the_next_forward_pass(world):
    source, model = sharded(Transformer()), sharded(Transformer().bfloat16())
    theirs, ours = train(source, with_masters(source)), with_masters(model)
    with torch.no_grad():
        model(batch(0))
        fusedopt.load_float32_state_dict(model, ours, source.state_dict())
        assert_same(*(list(map(whole, each.master_params())) for each in (ours, theirs)))
        assert model(batch(0)).item() == pytest.approx(source(batch(0)).item(), abs=0.01)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("world", [2])
def test_state_is_read_and_set_as_dtensors(world, state_dtype):
    model = sharded(Transformer().bfloat16())
    optimizer = train(model, with_masters(model, state_dtype=state_dtype), share=own_share())
    for param, master in zip(model.parameters(), optimizer.master_params(), strict=True):
        before = optimizer.get_state(param)
        assert before["exp_avg"].placements == param.placements
        optimizer.set_state(param, exp_avg=-before["exp_avg"], master=master * 2, step=9)
        after = optimizer.get_state(param)
        error = whole(after["exp_avg"] + before["exp_avg"]).norm()
        assert error <= 0.02 * whole(before["exp_avg"]).norm()
        assert_same(whole(param).float(), (whole(master) * 2).bfloat16().float())
        with unchanged(optimizer), pytest.raises(ValueError, match="is not a DTensor"):
            optimizer.set_state(param, exp_avg=torch.zeros(param.shape))
    train(model, optimizer, steps=[0], share=own_share())
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {10}


@pytest.mark.parametrize("world", [2])
def test_a_sharded_parameter_is_pruned(world):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    placements = [Shard(0)]

    def pruned(tensor):
        return distribute_tensor(whole(tensor.detach())[::2], mesh, placements)

    old = torch.nn.Parameter(distribute_tensor(torch.randn(9, 40), mesh, placements))
    optimizer = fusedopt.AdamW([old], state_dtype="int8")
    old.grad = torch.ones_like(old)
    optimizer.step()
    new = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(pruned(old))
    optimizer.state[new] = optimizer.state.pop(old)
    state = optimizer.get_state(new)
    optimizer.set_state(new, **{k: pruned(v) for k, v in state.items() if isinstance(v, DTensor)})
    new.grad = torch.ones_like(new)
    optimizer.step()
    expected = torch.full((5, 40), 0.19)
    torch.testing.assert_close(
        whole(optimizer.get_state(new)["exp_avg"]), expected, atol=0, rtol=0.02
    )


@pytest.mark.parametrize("wrap", [sharded, offloaded])
@pytest.mark.parametrize("world", [2])
def test_forward_passes_see_the_averages_inside_ema_weights_alone(world, wrap):
    model, plain = wrap(Transformer()), Transformer()
    optimizer = fusedopt.AdamW(model.parameters(), lr=0.1, ema_decay=0.9)
    train(model, optimizer, share=own_share())
    plain.load_state_dict(fusedopt.float32_state_dict(model, optimizer, average=True))
    assert_same(list(plain.parameters()), list(map(whole, optimizer.ema_params())))
    with torch.no_grad():
        own = model(batch(0))  # FSDP2 leaves the outermost weights gathered.
        with optimizer.ema_weights():
            torch.testing.assert_close(model(batch(0)), plain(batch(0)))
        assert_same(model(batch(0)), own)


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("world", [2])
def test_fsdp1_is_refused(world, use_orig_params):
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(Transformer(), device_id=cpu, use_orig_params=use_orig_params)
    with pytest.raises(ValueError, match="fully_shard instead"):
        fusedopt.float32_state_dict(model, with_masters(model))
