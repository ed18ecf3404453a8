import pytest
import torch

import fusedopt
from reference import OPTIMIZERS, checked_step, run_checked
from runs import SHAPES, clones, give_grads, make_params, snapshot


def test_clipping_equals_clip_grad_norm(device):
    ours = make_params(SHAPES, device)
    theirs = clones(ours)
    # With a large eps the size of the gradient matters.
    fused = fusedopt.AdamW([{"params": [p]} for p in ours], lr=0.1, eps=1e-2, max_grad_norm=0.7)
    plain = torch.optim.AdamW(theirs, lr=0.1, eps=1e-2)
    for _ in range(3):
        give_grads(ours, theirs)
        norm = torch.nn.utils.clip_grad_norm_(theirs, 0.7)
        fused.step()
        plain.step()
        torch.testing.assert_close(fused.grad_norm, norm, rtol=1e-5, atol=0)
    torch.testing.assert_close(ours, theirs)


def test_each_group_has_its_own_limit_on_the_one_norm(device):
    limits = [0.1, None, float("inf")]
    groups = [{"params": make_params([500], device), "max_grad_norm": limit} for limit in limits]
    run_checked(fusedopt.AdamW(groups))


def test_grad_norm_is_none_without_clipping_and_a_new_tensor_with_it(device):
    optimizer = fusedopt.AdamW(make_params([5], device))
    run_checked(optimizer, steps=1)
    assert optimizer.grad_norm is None
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    run_checked(optimizer, steps=1)
    first = optimizer.grad_norm
    run_checked(optimizer, steps=1)
    assert first != optimizer.grad_norm


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_non_finite_norm_skips_the_step(device, optimizer, bad):
    params = make_params(SHAPES, device) + make_params([10], "cpu", torch.float64)
    optimizer = optimizer(params, max_grad_norm=1.0)
    run_checked(optimizer, steps=1)
    before = snapshot(optimizer)
    params[3].grad[2, 4099] = bad
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert snapshot(optimizer) == before
    run_checked(optimizer, steps=1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("amp_scaling", [True, False])
@pytest.mark.parametrize("unscale_first", [True, False])
@pytest.mark.parametrize("max_grad_norm", [None, 0.1])
@pytest.mark.needs_torch(2, 3)
def test_grad_scaler(device, optimizer, amp_scaling, unscale_first, max_grad_norm):
    scaled = make_params(SHAPES, device)
    plain = clones(scaled)
    options = {"lr": 0.1, "max_grad_norm": max_grad_norm}
    options.update({"eps": 1e-2} if "eps" in optimizer._own_options else {})
    ours, control = (
        optimizer(scaled, amp_scaling=amp_scaling, **options),
        optimizer(plain, **options),
    )
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    scaler.scale(torch.ones((), device=device))
    for overflows in (True, False, False, True, False):
        give_grads(scaled, plain)
        for p in scaled:
            p.grad *= scaler.get_scale()
        if overflows:
            scaled[2].grad[1, 1] = torch.inf
        else:
            control.step()
        if unscale_first:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        assert all(map(torch.equal, scaled, plain))
    assert snapshot(ours) == snapshot(control)


def test_a_huge_loss_scale_does_not_overflow_the_norm(device):
    (p,) = make_params([5000], device)
    optimizer = fusedopt.AdamW([p], max_grad_norm=1.0)
    p.grad = torch.randn_like(p) * 2.0**100
    optimizer.grad_scale = torch.tensor(2.0**100, device=device)
    checked_step(optimizer, grad_scale=2.0**100)


@pytest.mark.parametrize(
    ("options", "offered"),
    [
        ({}, False),
        ({"fused": True}, True),
        ({"capturable": True}, True),
        ({"amp_scaling": True}, True),
        ({"fused": True, "amp_scaling": False}, False),
    ],
)
def test_amp_scaling_follows_fused_and_capturable(options, offered):
    optimizer = fusedopt.AdamW(make_params([1], "cpu"), **options)
    assert getattr(optimizer, "_step_supports_amp_scaling", False) == offered


@pytest.mark.needs_torch(2, 3)
@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.Lion, fusedopt.apex.FusedAdam])
@pytest.mark.parametrize("master_weights", [True, False])
def test_a_scaler_steps_fp16_parameters_even_if_they_were_cast_later(device, kind, master_weights):
    p = torch.ones(9, device=device, requires_grad=True)
    optimizer = kind([p], betas=(0.9, 0.9), master_weights=master_weights)
    p.data = p.data.half()
    scaler = torch.amp.GradScaler(device, init_scale=128)
    scaler.scale(p.float().sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(optimizer.state[p]["exp_avg"], torch.full((9,), 0.1, device=device))


def test_frozen_fp16_weights_beside_float32_adapters_leave_scaling_to_the_scaler():
    params = [torch.ones(3, dtype=torch.float16), torch.ones(3, requires_grad=True)]
    assert not fusedopt.AdamW(params)._step_supports_amp_scaling
