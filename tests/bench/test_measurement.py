from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from fusedopt.bench.harness.device import open_device
from fusedopt.bench.step.contenders import FUSEDOPT, PEERS
from fusedopt.bench.step.measurement import Case, measure
from fusedopt.bench.step.steps import STEPS
from fusedopt.bench.step.workloads import Workload

SMALL = Workload("small", [(300, 70), (70,), (3,), (5, 3, 7, 7)])
CPU = open_device(torch.device("cpu"))


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """It takes far longer than a case of this size."""
    monkeypatch.setattr("fusedopt.bench.step.measurement.gc", SimpleNamespace(collect=lambda: None))


def run(step, contender=FUSEDOPT, gradients="fixed", workload=SMALL, device=CPU):
    return measure(Case(workload, STEPS[step], contender, gradients), device, bandwidth=1e9)


def altered(alter):
    """fusedopt, with `alter` applied to each new optimizer."""

    def build(params, step):
        optimizer = FUSEDOPT.build(params, step)
        alter(optimizer)
        return optimizer

    return replace(FUSEDOPT, build=build)


@pytest.mark.parametrize("gradients", ["fixed", "moving"])
@pytest.mark.parametrize(
    ("contender", "step"),
    [(c, s) for c in (FUSEDOPT, PEERS["torch"], PEERS["torch-fused"]) for s in c.steps["cpu"]],
    ids=lambda value: getattr(value, "name", value),
)
def test_right_steps_are_timed(contender, step, gradients, device):
    result = run(step, contender, gradients, device=open_device(torch.device(device)))
    assert (result.status, result.reason) == ("ok", None)
    assert result.floor_ms == pytest.approx(21_808 * STEPS[step].bytes_moved / 1e6)
    assert result.ratio == result.ms / result.floor_ms
    if device == "cuda" and contender is FUSEDOPT:
        assert 0 <= result.extra_bytes < 4e6


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "option",
    [{"lr": 0.0}, {"lr": 1.2e-3}, {"betas": (0.8, 0.99), "lr_decay": 0.1, "momentum": 0.5}],
    ids=str,
)
def test_wrong_step_gets_no_time(step, option):
    result = run(step, altered(lambda optimizer: optimizer.param_groups[0].update(option)))
    assert (result.status, result.ms) == ("failed", None)
    assert result.reason.startswith("wrong result")


@pytest.mark.parametrize(
    ("step", "instead"),
    [("adamw-clip", "adamw"), ("lamb", "lamb-noclip"), ("lamb-noclip", "adamw")],
)
def test_cheaper_step_gets_no_time(step, instead):
    cheat = replace(FUSEDOPT, build=lambda params, _: FUSEDOPT.build(params, STEPS[instead]))
    assert run(step, cheat).reason.startswith("wrong result")


@pytest.mark.parametrize("contender", [FUSEDOPT, PEERS["torch-fused"]], ids=lambda c: c.name)
def test_a_group_for_each_tensor(contender):
    built = []

    def build(params, step):
        built.append(contender.build(params, step))
        return built[0]

    case = Case(SMALL, STEPS["adamw-clip"], replace(contender, build=build), groups="each")
    result = measure(case, CPU, bandwidth=1e9)
    assert (result.status, result.groups) == ("ok", "each")
    assert [len(group["params"]) for group in built[0].param_groups] == [1, 1, 1, 1]


def test_the_codes_of_bitsandbytes_are_checked_too(device):
    pytest.importorskip("bitsandbytes")
    peer, on_device = PEERS["bitsandbytes"], open_device(torch.device(device))
    assert run("adamw-int8-stochastic", peer, device=on_device).reason is None


def test_codes_that_are_not_written_get_no_time():
    def forget(optimizer):
        entry = optimizer.state[optimizer.param_groups[0]["params"][0]]
        optimizer.register_step_post_hook(lambda *_: entry["exp_avg_codes"].zero_())

    assert "first moment of tensor 0" in run("adamw-int8-master24", altered(forget)).reason


def test_wrong_last_element_is_found():
    def spoil(optimizer):
        tail = optimizer.param_groups[0]["params"][3].detach().view(-1)[-1]
        optimizer.register_step_post_hook(lambda *_: tail.add_(1e-4))

    assert "parameter of tensor 3" in run("adamw", altered(spoil)).reason


@pytest.mark.parametrize(("gradients", "places"), [("fixed", 1), ("moving", 43)])
def test_addresses_of_the_gradients(gradients, places):
    addresses = []

    def watch(optimizer):
        param = optimizer.param_groups[0]["params"][1]
        optimizer.register_step_pre_hook(lambda *_: addresses.append(param.grad.data_ptr()))

    run("adamw", altered(watch), gradients)
    assert (len(addresses), len(set(addresses))) == (3 + 5 * 8, places)


def test_workload_that_does_not_fit_is_skipped():
    result = run("adamw", workload=Workload("vast", [(10**13,)]))
    assert (result.status, result.ms) == ("skipped", None)
    assert "GB are free" in result.reason


def test_peer_that_cannot_compile_is_reported():
    def build(params, step):
        raise RuntimeError("Ninja is required\nto load C++ extensions")

    result = run("adamw", replace(PEERS["deepspeed"], build=build))
    assert (result.status, result.reason) == ("failed", "RuntimeError: Ninja is required")
