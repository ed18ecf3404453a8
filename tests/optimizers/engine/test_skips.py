"""Steps that are skipped for their norm are counted, and a run of them is reported."""

import math

import pytest
import torch

import fusedopt
from fusedopt.apex import FusedLAMB
from reference import OPTIMIZERS
from runs import make_params, params_of, warnings_about

RUN = 20


def step_with(optimizer, value, times=1):
    for p in params_of(optimizer):
        p.grad = torch.full_like(p, value)
    for _ in range(times):
        optimizer.step()


@pytest.mark.parametrize("kind", [*OPTIMIZERS, FusedLAMB])
def test_each_skipped_step_counts_once(device, kind):
    params = make_params([5, 0, 70_000], device) + make_params([3], "cpu", torch.float64)
    optimizer, other = (kind(params, max_grad_norm=1.0) for _ in range(2))
    counts = [optimizer.skipped_steps]
    for value in (1.0, math.nan, math.inf, 1.0, -math.inf):
        step_with(optimizer, value)
        counts.append(optimizer.skipped_steps)
    assert counts == [0, 0, 1, 2, 2, 3]
    assert other.skipped_steps == 0


def test_nothing_is_skipped_without_clipping(device):
    (p,) = make_params([5], device)
    optimizer = fusedopt.AdamW([p])
    step_with(optimizer, math.nan)
    assert optimizer.skipped_steps == 0
    assert p.isnan().all()


def test_only_an_unbroken_run_is_reported_and_only_once(device):
    optimizer = fusedopt.AdamW(make_params([5], device), max_grad_norm=1.0)
    with warnings_about(f"{RUN} steps in a row were skipped") as seen:
        for _ in range(2):
            step_with(optimizer, math.nan, times=RUN - 1)
            step_with(optimizer, 1.0)
        assert not seen
        step_with(optimizer, math.nan, times=RUN)
        assert optimizer.skipped_steps == 3 * RUN - 2  # Which lets a GPU catch up.
        step_with(optimizer, math.nan, times=2 * RUN)
    assert len(seen) == 1


@pytest.mark.gpu
def test_counting_and_warning_do_not_wait_for_the_gpu():
    optimizer = fusedopt.AdamW(make_params([5], "cuda"), max_grad_norm=1.0)
    step_with(optimizer, math.nan, times=RUN - 1)
    torch.cuda._sleep(50_000_000)  # So that this step cannot see its own skip.
    optimizer.step()
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    stalled = torch.cuda.Event()
    stalled.record()
    with pytest.warns(UserWarning, match="in a row"):
        optimizer.step()
    assert not stalled.query()
    assert optimizer.skipped_steps == RUN + 1


@pytest.mark.gpu
def test_replays_of_a_graph_are_counted():
    (p,) = make_params([5], "cuda")
    optimizer = fusedopt.AdamW([p], max_grad_norm=1.0, capturable=True)
    step_with(optimizer, 1.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for value in (math.nan, 1.0, math.inf):
        p.grad.fill_(value)
        graph.replay()
    assert optimizer.skipped_steps == 2


def test_a_run_is_seen_whichever_parameters_take_turns(device):
    *heads, trunk = params = make_params([5, 5, 5], device)
    optimizer = fusedopt.LAMB(params)
    with warnings_about("in a row") as seen:
        for step in range(7 + RUN + 1):
            optimizer.zero_grad()
            ((heads[step % 2] * trunk).sum() * (1.0 if step < 7 else math.nan)).backward()
            optimizer.step()
            assert optimizer.skipped_steps == max(step - 6, 0)
    assert len(seen) == 1
