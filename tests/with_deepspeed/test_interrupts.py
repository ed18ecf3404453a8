"""Ctrl-C leaves a step of DeepSpeed's classes whole or untaken."""

import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusedopt.deepspeed._contracts import CONTRACTS
from with_deepspeed.environment import before

NAMES = [contract.optimizer for contract in CONTRACTS if contract.optimizer]


@pytest.fixture(autouse=True, params=[signal.SIGINT])
def number(request):
    previous = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    assert signal.signal(request.param, previous) is signal.default_int_handler


def outcome(optimizer):
    state = [
        {key: torch.as_tensor(value).tolist() for key, value in entry.items()}
        for entry in optimizer.state.values()
    ]
    return [param.tolist() for param in optimizer.param_groups[0]["params"]], state


def check_every_moment(make, step, number):
    """Sends the signal at each call and return, in fusedopt and in DeepSpeed, in turn."""
    control = make()
    untaken = outcome(control)
    step(control)
    whole, seen = outcome(control), set()
    for moment in itertools.count():
        optimizer, moments = make(), itertools.count()

        def watch(frame, event, _, moments=moments, moment=moment):
            is_ours = frame.f_globals["__name__"].startswith(("fusedopt.", "deepspeed."))
            if is_ours and event != "c_call" and next(moments) == moment:
                signal.raise_signal(number)

        try:
            with torch.enable_grad():  # Which restores what an interrupted no_grad leaves.
                sys.setprofile(watch)
                step(optimizer)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        seen.add([untaken, whole].index(outcome(optimizer)))
        if next(moments) <= moment:
            break
    assert seen == {0, 1}


def maker(kind, steps=0, dtypes=(torch.float32, torch.float32), step=lambda o: o.step()):
    def make():
        params = [torch.ones(3, dtype=dtype) for dtype in dtypes]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = kind(params, lr=0.25)
        for _ in range(steps):
            step(optimizer)
        return optimizer

    return make


pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.mark.parametrize("steps", [0, 1], ids=["first step", "shortcut"])
@pytest.mark.parametrize("name", NAMES)
def test_a_step(classes, name, steps, number):
    check_every_moment(maker(classes[name], steps), lambda o: o.step(), number)


@pytest.mark.parametrize("number", [signal.SIGUSR1], indirect=True)
def test_mixed_dtypes_and_a_schedulers_signal(classes, number):
    make = maker(classes["FusedAdam"], 1, (torch.float16, torch.float32))
    check_every_moment(make, lambda o: o.step(), number)


@pytest.mark.parametrize("method", ["step_subgroup", "rollback_subgroup"])
def test_superoffloads_methods(classes, method, number):
    if before("0.18.0"):
        pytest.skip("this DeepSpeed has no SuperOffload")
    make = maker(classes["DeepSpeedCPUAdam"], 2, [torch.float32], lambda o: o.step_subgroup(0))
    check_every_moment(make, lambda o: getattr(o, method)(0), number)


def test_a_deferred_signal_still_arrives(classes, number):
    optimizer = maker(classes["DeepSpeedCPUAdam"])()

    class Rate(float):
        def __float__(self):
            signal.raise_signal(number)
            return 0.25

    optimizer.param_groups[0]["lr"] = Rate()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert outcome(optimizer)[0] == 2 * [pytest.approx(3 * [0.75])]


def test_another_thread_can_step(classes):
    optimizer = maker(classes["DeepSpeedCPUAdam"])()
    with ThreadPoolExecutor() as pool:
        pool.submit(optimizer.step).result()
    assert [entry["step"] for entry in optimizer.state.values()] == [1, 1]
