"""LAMB's one-pass kernel waits until it has the whole GPU, which a collective may never allow."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fusedopt
from fusedopt._engine import update
from reference import checked_step
from runs import clones, give_grads, make_params, snapshot

pytestmark = pytest.mark.gpu

SHAPES = [4_200_001, 3, 70_000]  # The first takes every multiprocessor.


@pytest.fixture(params=[False, True], ids=["alone", "with other ranks"])
def other_ranks(request, monkeypatch):
    monkeypatch.setattr(update, "has_other_ranks", lambda: request.param)
    return request.param


def test_two_passes_are_taken_beside_other_ranks(other_ranks):
    params = make_params(SHAPES, "cuda")
    optimizer = fusedopt.LAMB(params, lr=0.1)
    give_grads(params)
    checked_step(optimizer)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        optimizer.step()
        torch.cuda.synchronize()
    names = " ".join(event.name for event in trace.events())
    assert ("resident_kernel" in names, "apply_kernel" in names) == (not other_ranks, other_ranks)


def test_a_step_beside_a_long_running_kernel(other_ranks):
    first = make_params(SHAPES, "cuda")
    second = clones(first)
    quiet, disturbed = (fusedopt.LAMB(params, lr=0.1) for params in (first, second))
    give_grads(first, second)
    for _ in range(4):
        quiet.step()
    ours, theirs = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(ours):
        disturbed.step()  # Loading a kernel or taking new memory can wait for the whole device.
        torch.cuda._sleep(1)
    torch.cuda.synchronize()

    with torch.cuda.stream(theirs):
        torch.cuda._sleep(2_000_000_000)
    with torch.cuda.stream(ours):
        for _ in range(3):
            disturbed.step()
            ours.synchronize()
    if other_ranks:
        assert not theirs.query(), "the step waited for the other stream"
    torch.cuda.synchronize()
    assert snapshot(disturbed) == snapshot(quiet)
