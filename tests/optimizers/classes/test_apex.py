import copy
import json
import pickle
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch

from fusedopt import apex
from runs import clones, give_grads, make_params, snapshot

PEERS = json.loads((Path(__file__).parents[2] / "data" / "peer-trajectories.json").read_text())
CASES = [case for case in PEERS["cases"] if case["optimizer"].startswith("apex.")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['optimizer']}{case['kwargs']}")
def test_trajectories_recorded_from_apex(device, case):
    def tensors(values):
        pairs = zip(values, PEERS["shapes"])
        return [torch.tensor(flat, device=device).view(shape) for flat, shape in pairs]

    params = tensors(PEERS["initial"])
    optimizer = getattr(apex, case["optimizer"].removeprefix("apex."))(params, **case["kwargs"])
    for grads in PEERS["grads"]:
        for p, grad in zip(params, tensors(grads)):
            p.grad = grad
        optimizer.step()
    for p, expected in zip(params, tensors(case["final"])):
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


@pytest.mark.parametrize(
    ("kind", "switch"), [(apex.FusedAdam, "eps_inside_sqrt"), (apex.FusedLAMB, "grad_averaging")]
)
def test_a_switch_given_as_text_is_refused(kind, switch):
    with pytest.raises(TypeError, match=f"{switch} must be True or False"):
        kind(make_params([3], "cpu"), **{switch: "False"})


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


@pytest.mark.parametrize("kind", [apex.FusedAdam, apex.FusedLAMB])
def test_its_attributes_show_the_options_and_set_them(kind):
    params, others = make_params([30], "cpu"), make_params([30], "cpu")
    others[0].data.copy_(params[0])
    changed = kind(params, weight_decay=0.5)
    control = kind(others, weight_decay=0.5, adam_w_mode=False, set_grad_none=False)
    assert (changed.adam_w_mode, changed.set_grad_none) == (1, True)
    changed.adam_w_mode, changed.set_grad_none = 0, False
    give_grads(params, others)
    for each in (changed, control):
        each.step()
        each.zero_grad()
    assert snapshot(changed) == snapshot(control)
    assert params[0].grad is not None
    copied = pickle.loads(pickle.dumps(changed))
    assert (copied.adam_w_mode, copied.set_grad_none) == (0, False)
    with pytest.raises(TypeError, match="must be True or False"):
        changed.adam_w_mode = "False"


def test_each_class_has_its_own_attributes_too():
    adam = apex.FusedAdam(make_params([3], "cpu"), capturable=True)
    assert (adam.capturable, adam.master_weights) == (True, False)
    assert adam.param_groups_master == [{"params": [None]}]
    lamb = apex.FusedLAMB(make_params([3], "cpu"), weight_decay=0.0)
    assert not lamb.use_nvlamb
    lamb.use_nvlamb = True
    give_grads(lamb.param_groups[0]["params"])
    lamb.step()
    assert lamb.trust_ratios().item() != 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_master_weights_are_shown_in_groups(device, dtype):
    params = make_params([30, 7], device, dtype)
    optimizer = apex.FusedAdam([{"params": [p]} for p in params], master_weights=True)
    for _ in range(2):
        masters = [group["params"][0] for group in optimizer.param_groups_master]
        assert all(map(torch.equal, masters, optimizer.master_params()))
        assert all(torch.equal(master.to(dtype), p) for master, p in zip(masters, params))
        give_grads(params)
        optimizer.step()


def test_a_script_can_restore_fp16_master_weights_itself(device):
    saved = torch.randn(30, device=device)
    param = torch.zeros(30, device=device, dtype=torch.float16)
    optimizer = apex.FusedAdam([param], master_weights=True)
    optimizer.param_groups_master[0]["params"][0].copy_(saved)
    param.copy_(saved)
    assert torch.equal(optimizer.master_params()[0], saved)


@pytest.mark.parametrize("capturable", [True, False])
@pytest.mark.parametrize("unscales_first", [True, False])
def test_step_takes_the_grad_scaler(device, capturable, unscales_first):
    if device == "cpu" and not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch has a GradScaler only for the GPU")
    kind = torch.cuda.amp.GradScaler if device == "cuda" else partial(torch.amp.GradScaler, "cpu")
    scaler, first = kind(init_scale=64.0), make_params([30], device)
    second = clones(first)
    ours, control = apex.FusedAdam(first, 0.5, capturable=capturable), apex.FusedAdam(second, 0.5)
    for factor in (1.0, float("inf"), 3.0):
        ours.zero_grad()
        scaler.scale(first[0].sum() * factor).backward()
        if unscales_first:
            scaler.unscale_(ours)
        ours.step(grad_scaler=scaler)
        scaler.update()
        if factor < 4:
            second[0].grad = torch.full_like(second[0], factor)
            control.step()
    assert snapshot(ours) == snapshot(control)
    assert (scaler.get_scale(), int(ours.param_groups[0]["step"])) == (32.0, 2)
    assert not hasattr(ours, "found_inf")


@pytest.mark.parametrize(
    ("limit", "factor"), [(1.0, 0.1), (20, 1.0), (0, 1.0), (-1, 1.0), (numpy.int64(-1), 1.0)]
)
def test_adam_clips_as_bert_asks(limit, factor):
    param = torch.ones(4)
    param.grad = torch.full((4,), 5.0)
    optimizer = apex.FusedAdam([param], bias_correction=False, max_grad_norm=limit, use_mt=True)
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].tolist() == pytest.approx(4 * [0.5 * factor], 1e-5)


def test_eps_may_go_inside_the_root():
    param = torch.ones(1)
    param.grad = torch.full((1,), 2.0)
    apex.FusedAdam([param], 0.1, betas=(0.5, 0.75), eps=3.0, eps_inside_sqrt=True).step()
    assert param.item() == pytest.approx(1 - 0.1 * 0.25**0.5 / 0.5 * 1 / (1 + 3) ** 0.5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (apex.FusedAdam, {"adam_w_mode": False, "max_grad_norm": 2.0}),
        (apex.FusedLAMB, {"adam_w_mode": False, "use_nvlamb": True}),
    ],
)
def test_it_can_be_made_from_its_own_defaults(kind, options):
    original = kind([torch.ones(3)], **options)
    for each in (original, copy.deepcopy(original)):
        assert kind([torch.ones(3)], **each.defaults).defaults == original.defaults


def test_what_is_not_served_names_the_way_forward():
    optimizer = apex.FusedAdam([torch.ones(3)])
    with pytest.raises(RuntimeError, match=r"FP16_Optimizer.*master_weights=True"):
        optimizer.step(grads=[torch.ones(3)], scale=128.0)
    with pytest.raises(TypeError, match="grad_scalar"):
        optimizer.step(grad_scalar=None)
    with pytest.raises(AttributeError, match=r"no multi_tensor_adam.*Call step\(\)"):
        _ = optimizer.multi_tensor_adam
    with pytest.raises(ValueError, match=r"amp_scale_adjustment.*GradScaler"):
        apex.FusedAdam([torch.ones(3)], amp_scale_adjustment=2.0)


@pytest.mark.parametrize("kind", [apex.FusedAdam, apex.FusedLAMB])
def test_a_group_that_asks_for_8_bit_moments_is_refused(kind):
    with pytest.raises(ValueError, match="keeps float32 moments"):
        kind([{"params": [torch.ones(3)], "state_dtype": "int8"}])
