"""Muon on sharded matrices: each goes whole to one rank."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import fusedopt
from distributed.placed import Twins, unchanged, unevenly_summed
from distributed.resuming import assert_resumes_exactly
from distributed.transformer import Transformer, assert_same_run, own_share, sharded, train
from fusedopt._muon import schedule, stages

MUON = partial(fusedopt.Muon, lr=0.02)


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def each_kind(mesh):
    shapes = [(20, 12), (20, 12), (7, 30), (2, 9), (6, 3, 2, 2), (5, 8, 6)]
    others = [
        ((12, 7), mesh, [Shard(1)]),
        ((2, 8, 6), mesh, [Shard(1)]),
        ((6, 6), mesh, [Replicate()]),
    ]
    return [*((shape, mesh, [Shard(0)]) for shape in shapes), *others, ((6, 6), None, None)]


def for_a_model(model, **options):
    return fusedopt.Muon(fusedopt.muon_groups(model), 0.02, max_grad_norm=0.1, **options)


@pytest.mark.parametrize("scratch", [10**9, 6000])
@pytest.mark.parametrize("world", [2, 3])
def test_shards_move_as_the_whole_does(world, scratch):
    with mock.patch.object(schedule, "SCRATCH_BYTES", scratch):
        twins = Twins(each_kind(mesh := line()), partial(MUON, max_grad_norm=1.0)).train()
        twins.draw_gradients()
        twins.params[-2].grad = unevenly_summed(twins.wholes[-2].grad, mesh)
        twins.params[1].grad = twins.wholes[1].grad = None
        twins.step()
    twins.assert_equal()


@pytest.mark.parametrize("world", [2])
def test_the_result_comes_back_in_fp16_as_on_a_gpu(world):
    with mock.patch.object(schedule, "dtype_on", return_value=torch.float16):
        Twins(each_kind(line()), partial(MUON, lr=1e-3)).train().assert_equal()


@pytest.mark.parametrize(
    "options", [{}, {"step_in_backward": True, "max_grad_norm": None}], ids=str
)
@pytest.mark.parametrize("world", [2])
def test_fsdp2_trains_as_one_rank_does(world, options):
    options = {"max_grad_norm": 0.1, **options}
    runs = []
    for model, share in (sharded(Transformer()), own_share()), (Transformer(), (0, 1)):
        runs.append(train(model, MUON(fusedopt.muon_groups(model), **options), share=share))
    assert_same_run(*runs, tolerance=2e-4)


@pytest.mark.parametrize("world", [2])
def test_a_sharded_checkpoint_resumes(world):
    models = [sharded(Transformer()) for _ in range(2)]
    pairs = [(model, for_a_model(model, ema_decay=0.5, state_dtype="int8")) for model in models]
    assert_resumes_exactly(*pairs, {})


@pytest.mark.parametrize("world", [3])
def test_no_rank_repeats_anothers_work(world):
    twins = Twins(
        6 * [((20, 12), mesh := line(), [Shard(0)])] + 3 * [((9, 9), mesh, [Shard(0)])], MUON
    )
    twins.draw_gradients()
    with mock.patch.object(stages, "Iteration", wraps=stages.Iteration) as made:
        twins.optimizer.step()
    counts = [each for call in made.call_args_list for each in call.args[1].items()]
    assert [(kind.rows, count) for kind, count in counts] == [(20, 2), (9, 1)]


@pytest.mark.parametrize("world", [3])
def test_a_refusal_on_one_rank_leaves_none_waiting(world):
    twins = Twins(each_kind(line()), MUON).train(1)
    with unchanged(twins.optimizer):
        if dist.get_rank() == 1:
            twins.params[-1].grad = twins.params[-1].grad.to_sparse()
            with pytest.raises(RuntimeError, match="gradient is sparse"):
                twins.optimizer.step()
        else:
            twins.optimizer.step()
    twins.train(1).assert_equal()


@pytest.mark.parametrize("world", [4])
def test_replicas_are_served_and_a_cut_along_two_dimensions_is_refused(world):
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [((9, 8), mesh, [Replicate(), Shard(0)]), ((4, 9, 8), mesh, [Shard(0), Shard(1)])]
    Twins(layouts, MUON).train().assert_equal()
    with pytest.raises(RuntimeError, match="only one dimension of a mesh"):
        Twins([((8, 8), mesh, [Shard(0), Shard(1)])], MUON).train(1)
