import copy
import json
from pathlib import Path

import pytest
import torch

from fusedopt import apex
from reference import clones, give_grads, make_params, snapshot

PEERS = json.loads((Path(__file__).parents[2] / "data" / "peer-trajectories.json").read_text())
CASES = [case for case in PEERS["cases"] if case["optimizer"].startswith("apex.")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['optimizer']}{case['kwargs']}")
def test_trajectories_recorded_from_apex(device, case):
    def tensors(values):
        pairs = zip(values, PEERS["shapes"], strict=True)
        return [torch.tensor(flat, device=device).view(shape) for flat, shape in pairs]

    params = tensors(PEERS["initial"])
    optimizer = getattr(apex, case["optimizer"].removeprefix("apex."))(params, **case["kwargs"])
    for grads in PEERS["grads"]:
        for p, grad in zip(params, tensors(grads), strict=True):
            p.grad = grad
        optimizer.step()
    for p, expected in zip(params, tensors(case["final"]), strict=True):
        assert (p - expected).norm() <= 2e-5 * expected.norm()


@pytest.mark.parametrize("optimizer", [apex.FusedAdam, apex.FusedLAMB])
def test_checkpoints_have_apexs_form(device, optimizer):
    params = make_params([30, 7], device, torch.float16)
    original = optimizer(params, lr=0.1)
    for _ in range(3):
        give_grads(params)
        original.step()
    checkpoint = copy.deepcopy(original.state_dict())
    (group,) = checkpoint["param_groups"]
    assert group["step"] == 3
    assert {key: value.dtype for key, value in checkpoint["state"][0].items()} == {
        "exp_avg": torch.float32,
        "exp_avg_sq": torch.float32,
    }

    apex_keys = ("params", "step", "lr", "bias_correction", "betas", "eps", "weight_decay")
    checkpoint["param_groups"] = [{key: group[key] for key in apex_keys}]
    others = clones(params)
    resumed = optimizer(others)
    resumed.load_state_dict(checkpoint)
    give_grads(params, others)
    original.step()
    resumed.step()
    assert snapshot(resumed) == snapshot(original)


def test_capturable_keeps_its_count_on_the_device_and_does_not_count_an_overflow(device):
    first = make_params([30], device)
    second = clones(first)
    ours, control = apex.FusedAdam(first, 0.5, capturable=True), apex.FusedAdam(second, 0.5)
    for found_inf in (1.0, 0.0, 1.0, 0.0):
        give_grads(first, second)
        ours.found_inf = torch.tensor(found_inf, device=device)
        ours.step()
        if not found_inf:
            control.step()
    assert snapshot(ours) == snapshot(control)
    group = ours.param_groups[0]
    assert (group["step"].item(), group["step"].device.type) == (2, device)
    assert group["lr"].device.type == device


@pytest.mark.parametrize("set_grad_none", [True, False])
def test_zero_grad_follows_set_grad_none(set_grad_none):
    params = make_params([3], "cpu")
    give_grads(params)
    apex.FusedLAMB(params, set_grad_none=set_grad_none).zero_grad()
    assert (params[0].grad is None) == set_grad_none


@pytest.mark.parametrize("optimizer", [apex.FusedAdam, apex.FusedLAMB])
def test_amsgrad_is_refused_as_in_apex(optimizer):
    with pytest.raises(RuntimeError, match="AMSGrad"):
        optimizer(make_params([3], "cpu"), amsgrad=True)


@pytest.mark.parametrize("optimizer", [apex.FusedAdam, apex.FusedLAMB])
def test_a_checkpoint_from_before_the_first_step_resets_the_count(optimizer):
    params = make_params([3], "cpu")
    optimizer = optimizer(params)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    give_grads(params)
    optimizer.step()
    optimizer.load_state_dict(checkpoint)
    optimizer.step()
    assert optimizer.param_groups[0]["step"] == 1
