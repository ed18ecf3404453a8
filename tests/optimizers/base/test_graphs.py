"""A CUDA graph goes on writing to the addresses that it captured, whatever the optimizer does."""

import copy
import ctypes
import gc
import time
import warnings

import pytest
import torch

import fusedopt
from fusedopt._base.step.captures import load_in_place
from fusedopt.apex import FusedAdam
from reference import OPTIMIZERS
from runs import clones, give_grads, make_params, snapshot, warnings_about

SHAPES = [(), (7,), (33, 65)]


def captured(optimizer):
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return graph


def addresses_in(optimizer):
    return {value.data_ptr() for entry in optimizer.state.values() for value in entry.values()}


def assert_replay_harms_nobody(graph, old_addresses):
    """The allocator hands out freed blocks first, so these would lie where the state was."""
    gc.collect()
    bystanders = [torch.zeros(shape, device="cuda") for shape in SHAPES for _ in range(64)]
    graph.replay()
    assert old_addresses.isdisjoint(tensor.data_ptr() for tensor in bystanders)
    assert not any(tensor.any() for tensor in bystanders)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*OPTIMIZERS, FusedAdam])
@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, {"master_weights": True})]
)
def test_replays_go_on_from_a_checkpoint_that_fits(kind, dtype, options):
    first = make_params(SHAPES, "cuda", dtype)
    second = clones(first)
    rate = torch.tensor(0.5, device="cuda")
    graphed = kind(first, lr=rate, capturable=True, **options)
    eager = kind(second, lr=torch.tensor(0.125, device="cuda"), capturable=True, **options)
    give_grads(first, second)
    graph = captured(graphed)
    for _ in range(3):
        eager.step()
    for ours, theirs in zip(first, second):
        ours.detach().copy_(theirs.detach())

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a CUDA graph")
        graphed.load_state_dict(copy.deepcopy(eager.state_dict()))
    assert graphed.param_groups[0]["lr"] is rate
    for _ in range(2):
        graph.replay()
        eager.step()
    assert snapshot(graphed) == snapshot(eager)


def load_wider_moments(optimizer):
    checkpoint = copy.deepcopy(optimizer.state_dict())
    for entry in checkpoint["state"].values():
        entry.update({key: entry[key].double() for key in ("exp_avg", "exp_avg_sq")})
    optimizer.load_state_dict(checkpoint)


def load_no_state(optimizer):
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {}})


def load_another_number(optimizer):
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["param_groups"][0]["eps"] = 0.5
    optimizer.load_state_dict(checkpoint)


def start_afresh(optimizer):
    optimizer.state.clear()
    optimizer.step()


def mend(optimizer):
    optimizer.param_groups[0]["state_dtype"] = torch.bfloat16
    optimizer.step()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "replace", [load_wider_moments, load_no_state, load_another_number, start_afresh, mend]
)
def test_state_that_is_replaced_stays_alive_and_the_user_is_told(replace):
    params = make_params(SHAPES, "cuda")
    optimizer = fusedopt.AdamW(params, capturable=True)
    give_grads(params)
    graph = captured(optimizer)
    addresses = addresses_in(optimizer)
    with pytest.warns(UserWarning, match="capture it again"):
        replace(optimizer)
    assert_replay_harms_nobody(graph, addresses)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["cleared", "rebound", "optimizer deleted"])
def test_state_that_the_user_lets_go_of_stays_alive(how):
    params = make_params(SHAPES, "cuda")
    optimizer = fusedopt.LAMB(params, capturable=True)
    give_grads(params)
    graph = captured(optimizer)
    addresses = addresses_in(optimizer) | {optimizer.grad_norm.data_ptr()}
    if how == "cleared":
        optimizer.state.clear()
    elif how == "rebound":
        addresses.update(p.data_ptr() for p in params)
        for tensor in [*params, *(entry["exp_avg"] for entry in optimizer.state.values())]:
            tensor.data = tensor.data.clone()
    else:
        del optimizer
    assert_replay_harms_nobody(graph, addresses)


@pytest.mark.gpu
def test_state_is_freed_once_its_graph_has_gone():
    (param,) = make_params([2**22], "cuda")
    optimizer = fusedopt.AdamW([param], capturable=True)
    give_grads([param])
    graph = captured(optimizer)
    graph.replay()
    torch.cuda.synchronize()
    gc.collect()
    without_moments = torch.cuda.memory_allocated() - 2 * 4 * param.numel()
    del optimizer, graph
    deadline = time.monotonic() + 10  # CUDA tells of a graph's end from a thread of its own.
    while torch.cuda.memory_allocated() > without_moments and time.monotonic() < deadline:
        torch.cuda.synchronize()
        gc.collect()
    assert torch.cuda.memory_allocated() <= without_moments


@pytest.mark.parametrize(
    ("change", "warns"), [({}, False), ({"eps": 0.5}, True), ({"lr": 0.5}, True)]
)
def test_a_load_is_in_place_only_while_a_graph_lives(monkeypatch, change, warns):
    """The bookkeeping alone, with a step on the CPU standing for the capture."""
    lives = ctypes.c_uint32(1)
    params = make_params(SHAPES, "cpu")
    optimizer = fusedopt.AdamW(params)
    give_grads(params)
    optimizer.step()
    saved, expected = copy.deepcopy(optimizer.state_dict()), snapshot(optimizer)[1]["exp_avg"]
    saved["param_groups"][0].update(change)
    with monkeypatch.context() as patch:
        patch.setattr("fusedopt._base.step.updater.is_capturing", lambda: True)
        patch.setattr("fusedopt._base.step.updater.check_capturable", lambda _: None)
        patch.setattr("fusedopt._base.step.captures.hold_for_graph", lambda _: lives)
        optimizer.step()
    moment = optimizer.state[params[1]]["exp_avg"]
    with warnings_about("capture it again") as seen:
        optimizer.load_state_dict(saved)
    assert len(seen) == warns
    assert optimizer.state[params[1]]["exp_avg"] is moment
    assert snapshot(optimizer)[1]["exp_avg"] == expected
    lives.value = 0
    optimizer.load_state_dict(saved)
    assert optimizer.state[params[1]]["exp_avg"] is not moment


@pytest.mark.parametrize(("rates", "fit"), [((0.5, 0.5), True), ((0.5, 0.25), False)])
def test_groups_that_share_a_tensor_rate_each_get_the_checkpoints(device, rates, fit):
    shared = torch.tensor(1.0, device=device)
    loaded = [{"params": [], "lr": rate} for rate in rates]
    assert load_in_place([({"params": [], "lr": shared}, new) for new in loaded]) == fit
    assert tuple(float(group["lr"]) for group in loaded) == rates
    assert loaded[0]["lr"] is shared


def test_loading_in_place_narrows_no_state_and_passes_over_what_is_no_entry(device):
    old = {"exp_avg": torch.zeros(1, dtype=torch.bfloat16, device=device)}
    new = {"exp_avg": torch.full((1,), 1.001, device=device)}
    assert not load_in_place([(3, 4), (old, new)])
    assert new["exp_avg"].item() == pytest.approx(1.001)
