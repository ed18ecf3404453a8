"""Every kind of placement: updated like the whole tensor, or refused before any write."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import fusedopt
from distributed.placed import Twins, all_reduces_in, spread, unchanged, unevenly_summed
from distributed.transformer import OPTIMIZERS, each_optimizer

LAMB = OPTIMIZERS["lamb"]


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))


def each_kind(mesh):
    return [((7, 3), mesh, [Shard(0)]), ((5,), mesh, [Replicate()]), ((4,), None, None)]


def each_kind_on_a_square(mesh):
    return [
        ((5, 3), mesh, [Shard(0), Shard(1)]),
        ((3, 3), mesh, [Shard(0), Shard(0)]),
        ((1, 3), mesh, [Replicate(), Shard(0)]),
        ((6, 3), mesh, [Shard(1), Replicate()]),
        ((), mesh, [Replicate(), Replicate()]),
        ((0, 3), mesh, [Shard(1), Replicate()]),
        ((5,), mesh["rows"], [Shard(0)]),
        ((5,), mesh["columns"], [Shard(0)]),
        ((5,), None, None),
    ]


@each_optimizer
@pytest.mark.parametrize("world", [4])
def test_each_element_counts_once(world, name):
    Twins(each_kind_on_a_square(square()), OPTIMIZERS[name]).train().assert_equal()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"master_weights": True}),
        (torch.float16, {"master_weights": True}),
        (torch.float32, {"amsgrad": True, "maximize": True}),
        (torch.float64, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("world", [3])
def test_all_state_keeps_the_placement(world, dtype, options):
    twins = Twins(each_kind(line()), partial(OPTIMIZERS["adamw-clip"], **options), dtype).train()
    twins.assert_equal()
    for param, twin in zip(twins.params[:2], twins.wholes, strict=False):
        entry = twins.optimizer.state[param]
        assert entry.keys() == twins.reference.state[twin].keys()
        assert {entry[key].placements for key in entry.keys() - {"step"}} == {param.placements}


@pytest.mark.parametrize("world", [4])
def test_replicated_shards_stay_identical_under_stochastic_rounding(world):
    mesh = square()
    layouts = [((99, 7), mesh, [Replicate(), Shard(0)])]
    twins = Twins(layouts, partial(LAMB, stochastic_rounding=True), torch.bfloat16).train()
    replicas = [None, None]
    dist.all_gather_object(replicas, twins.params[0].to_local(), mesh.get_group("rows"))
    assert torch.equal(*replicas)


@pytest.mark.parametrize("world", [2])
def test_parameters_without_gradients_are_left_alone(world):
    twins = Twins(each_kind(line()), LAMB)
    for absent in ([0], [1, 2], [0, 1, 2], []):
        twins.draw_gradients()
        for index in absent:
            twins.params[index].grad = twins.wholes[index].grad = None
        twins.step()
        twins.assert_equal()


@pytest.mark.parametrize(("name", "expected"), [("adamw", 0), ("adamw-clip", 1), ("lamb", 2)])
@pytest.mark.parametrize("world", [2])
def test_collectives_do_not_grow_with_the_tensors(world, name, expected):
    for copies in (1, 20):
        twins = Twins(copies * each_kind(line()), OPTIMIZERS[name]).train(1)
        assert all_reduces_in(twins.optimizer.step) == expected
        for param, twin in zip(twins.params[1::3], twins.wholes[1::3], strict=True):
            param.grad = unevenly_summed(twin.grad, param.device_mesh)
        assert all_reduces_in(twins.optimizer.step) == expected + 1


@pytest.mark.parametrize("world", [4])
def test_partial_gradients_are_summed_but_not_written(world):
    mesh = square()
    grad_placements = [
        [Partial(), Partial()],
        [Partial("avg"), Replicate()],
        [Shard(0), Partial()],
        [Partial("avg"), Partial("avg")],
    ]
    layouts = [
        ((5, 3), mesh, [Replicate() if each.is_partial() else each for each in placements])
        for placements in grad_placements
    ]
    twins = Twins(layouts, LAMB)
    for param, twin, placements in zip(twins.params, twins.wholes, grad_placements, strict=True):
        term = torch.randn(param.to_local().shape)
        for dim, placement in enumerate(placements):
            term += 0 if placement.is_replicate() else mesh.get_local_rank(dim) * (dim + 1)
        param.grad = DTensor.from_local(term, mesh, placements, shape=(5, 3), stride=(3, 1))
        twin.grad = param.grad.full_tensor()
        torch.manual_seed(0)  # Uneven shards drew different amounts.
    terms = [param.grad.to_local().clone() for param in twins.params]
    twins.step()
    twins.assert_equal()
    assert all(map(torch.equal, terms, [param.grad.to_local() for param in twins.params]))


@pytest.mark.parametrize("world", [2])
def test_gradient_whose_collective_is_still_running(world):
    mesh = line()
    twins = Twins([((5,), mesh, [Replicate()])], LAMB)
    twins.draw_gradients()
    terms = unevenly_summed(twins.wholes[0].grad, mesh)
    twins.params[0].grad = terms.redistribute(mesh, [Replicate()], async_op=True)
    twins.step()
    twins.assert_equal()


@pytest.mark.parametrize("name", ["adamw-clip", "lamb"])
@pytest.mark.parametrize("world", [4])
def test_an_infinity_on_one_rank_skips_the_step_on_all(world, name):
    twins = Twins(each_kind_on_a_square(square()), OPTIMIZERS[name]).train(1)
    for index in (0, 3, 4, 6, 7, 8):
        twins.draw_gradients()
        if dist.get_rank() == 3:
            grad = twins.params[index].grad
            getattr(grad, "_local_tensor", grad).fill_(torch.inf)
        with unchanged(twins.optimizer):
            twins.optimizer.step()
        assert twins.optimizer.grad_norm.isinf()
    twins.train(1).assert_equal()


@each_optimizer
@pytest.mark.parametrize("world", [4])
def test_an_overflow_found_on_one_rank_skips_the_step_on_all(world, name):
    mesh = square()
    layouts = [((5,), mesh[dim], [Shard(0)]) for dim in mesh.mesh_dim_names]
    optimizer = Twins(layouts, OPTIMIZERS[name]).train(1).optimizer
    optimizer.found_inf = torch.tensor([float(dist.get_rank() == 3)])
    with unchanged(optimizer):
        optimizer.step()


@pytest.mark.parametrize("name", ["adamw-clip", "lamb"])
@pytest.mark.parametrize("world", [3])
def test_a_refusal_on_one_rank_leaves_none_waiting(world, name):
    mesh = line()
    twins = Twins(each_kind(mesh), OPTIMIZERS[name]).train(1)
    twins.params[1].grad = unevenly_summed(twins.wholes[1].grad, mesh)
    with unchanged(twins.optimizer):
        if dist.get_rank() == 1:
            twins.params[2].grad = twins.params[2].grad.to_sparse()
            with pytest.raises(RuntimeError, match=r"parameter 2 .* gradient is sparse"):
                twins.optimizer.step()
        else:
            twins.optimizer.step()
    twins.train(1).assert_equal()


@each_optimizer
@pytest.mark.parametrize("world", [2])
def test_misplaced_gradients_are_refused(world, name):
    mesh, ones = line(), torch.ones(4, 4)
    backwards = DeviceMesh("cpu", [1, 0])
    layouts = [((4, 4), mesh, [Shard(0)]), ((4, 4), mesh, [Replicate()]), ((4, 4), None, None)]
    twins = Twins(layouts, OPTIMIZERS[name]).train(1)
    for index, grad, cause in [
        (0, spread(ones, mesh, [Shard(1)]), "is placed as .* redistribute it"),
        (0, unevenly_summed(ones, mesh), "is placed as .*Partial"),
        (0, spread(ones, backwards, [Shard(0)]), "is on DeviceMesh"),
        (1, DTensor.from_local(ones, mesh, [Partial("max")]), "is placed as .*max"),
        (1, ones, "is not a DTensor"),
        (2, spread(ones, mesh, [Replicate()]), "is a tensor subclass"),
    ]:
        twins.draw_gradients()
        twins.params[index].grad = grad
        refusal = pytest.raises(RuntimeError, match=f"parameter {index} .* its gradient {cause}")
        with unchanged(twins.optimizer), refusal:
            twins.optimizer.step()
    twins.train(1).assert_equal()


@each_optimizer
@pytest.mark.parametrize("world", [2])
def test_partial_parameters_are_refused(world, name):
    plain, param = torch.ones(3, requires_grad=True), unevenly_summed(torch.ones(3), line())
    plain.grad, param.grad = torch.ones(3), param.clone()
    optimizer = OPTIMIZERS[name]([plain, param.requires_grad_()])
    with unchanged(optimizer), pytest.raises(RuntimeError, match=r"parameter 1 .* as \(Partial"):
        optimizer.step()


@pytest.mark.parametrize("world", [4])
def test_state_in_another_placement_is_moved(world):
    mesh, placements = square(), (Shard(0), Shard(1))
    twins = Twins([((4, 4), mesh, placements)], LAMB).train(1)
    entry = twins.optimizer.state[twins.params[0]]
    # Its shards have the right shape, and hold other elements.
    entry["exp_avg"] = entry["exp_avg"].redistribute(mesh, placements[::-1])
    twins.train(1).assert_equal()
    assert entry["exp_avg"].placements == placements


@pytest.mark.parametrize("world", [2])
def test_foreign_state_is_refused_though_its_shards_would_fit(world):
    twins = Twins([((4,), line(), [Replicate()])], LAMB).train(1)
    for moment, cause in [
        (torch.ones(4), "is not a DTensor"),
        (spread(torch.ones(4), DeviceMesh("cpu", [1, 0]), [Replicate()]), "is on DeviceMesh"),
    ]:
        twins.optimizer.state[twins.params[0]]["exp_avg"] = moment
        with unchanged(twins.optimizer), pytest.raises(RuntimeError, match=f"exp_avg {cause}"):
            twins.optimizer.step()


@each_optimizer
@pytest.mark.parametrize("world", [3])
def test_a_rank_outside_the_mesh_takes_no_part(world, name):
    twins = Twins([((5, 3), DeviceMesh("cpu", [0, 2]), [Shard(0)])], OPTIMIZERS[name]).train()
    if dist.get_rank() == 1:
        assert not twins.optimizer.state
    else:
        twins.assert_equal()


@pytest.mark.parametrize("world", [4])
def test_meshes_side_by_side(world):
    layouts = [((5, 3), DeviceMesh("cpu", ranks), [Shard(0)]) for ranks in ([0, 1], [2, 3])]
    twins = Twins(layouts, partial(LAMB, max_grad_norm=None)).train()
    own = dist.get_rank() // 2
    torch.testing.assert_close(twins.params[own].full_tensor(), twins.wholes[own])

    twins = Twins(layouts, LAMB)
    twins.draw_gradients()
    with unchanged(twins.optimizer), pytest.raises(RuntimeError, match="outside its mesh"):
        twins.optimizer.step()


@pytest.mark.parametrize("world", [2])
def test_backward_through_a_graph_from_before_the_step_raises(world):
    twins = Twins(each_kind(line()), fusedopt.AdamW)
    losses = [param.square().sum() for param in twins.params]
    twins.train(1)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
