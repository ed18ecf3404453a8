"""Work grows in line with the groups, optimizers and tensors. It is counted in Python's calls."""

import sys

import pytest

import fusedopt
from runs import ones


def calls_of(work):
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def making_groups(count, **options):
    groups = [{"params": ones(length=1)} for _ in range(count)]
    return lambda: fusedopt.AdamW(groups, **options)


def stepping_optimizers(count, **options):
    params = [ones(length=1) for _ in range(count)]
    optimizers = [fusedopt.AdamW(each, **options) for each in params]

    def work():
        sum(p for (p,) in params).backward()
        for optimizer in optimizers:
            optimizer.step()

    return work


def reaching_new_tensors(count):
    params = [ones(length=1)[0] for _ in range(count)]
    optimizer = fusedopt.AdamW(params)

    def work():
        for p in params:
            p.sum().backward()
            optimizer.step()
            p.grad = None

    return work


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (making_groups, {}),
        (reaching_new_tensors, {}),
        *(
            pytest.param(task, {"step_in_backward": True}, marks=pytest.mark.needs_torch(2, 1))
            for task in (making_groups, stepping_optimizers)
        ),
    ],
)
def test_four_times_as_many_take_four_times_the_calls(task, options):
    task(2, **options)()
    few, many = (calls_of(task(count, **options)) for count in (50, 200))
    assert many < 4.2 * few
