"""State follows a model that changes its dtype, in the middle of a run or across a checkpoint."""

import itertools

import pytest
import torch

import fusedopt
from reference import OPTIMIZERS, RULES
from runs import clones, make_params, ones, pushed, snapshot, step_together

HALVES = torch.bfloat16, torch.float16


def cast(optimizer, dtype, how):
    (p,) = optimizer.param_groups[0]["params"]
    if how == "in place":
        p.data, p.grad = p.data.to(dtype), None
        return optimizer
    resumed = type(optimizer)(clones([p], dtype))
    resumed.load_state_dict(optimizer.state_dict())
    return resumed


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("how", ["in place", "checkpoint"])
@pytest.mark.parametrize(
    ("before", "after", "moments"),
    [
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (torch.float32, torch.bfloat16, torch.float32),
    ],
)
def test_moments_are_widened_and_never_narrowed(device, kind, how, before, after, moments):
    optimizer = pushed(cast(pushed(kind(ones(before, device=device))), after, how))
    (entry,) = optimizer.state.values()
    assert {entry[key].dtype for key in RULES[kind][1]} == {moments}
    assert entry["step"] == 2


@pytest.mark.parametrize("how", ["in place", "checkpoint"])
def test_moments_that_were_asked_for_stay(how):
    optimizer = pushed(fusedopt.AdamW(ones(torch.bfloat16), state_dtype="bfloat16"))
    (entry,) = pushed(cast(optimizer, torch.float32, how)).state.values()
    assert entry["exp_avg_sq"].dtype == torch.bfloat16


def test_24_bit_state_that_passed_through_torch_gets_float32_moments_again():
    (p,) = params = ones(torch.bfloat16)
    ours = pushed(fusedopt.AdamW(params, master_weights=True, master_bits=24))
    theirs = torch.optim.AdamW(params)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(pushed(theirs).state_dict())
    assert ours.state[p]["exp_avg_sq"].dtype == torch.float32


@pytest.mark.parametrize("how", ["in place", "checkpoint"])
@pytest.mark.parametrize("bits", [24, 32])
@pytest.mark.parametrize(
    ("before", "after"),
    [pair for pair in itertools.product(HALVES, (*HALVES, torch.float32)) if pair[0] != pair[1]],
)
def test_the_low_bits_of_master_weights_come_along(device, how, bits, before, after):
    params = [torch.linspace(0.5, 2, 999, device=device).to(before).requires_grad_()]
    optimizer = fusedopt.AdamW(params, master_weights=True, master_bits=bits)
    step_together(optimizer)
    exact = optimizer.master_params()
    assert not torch.equal(exact[0], params[0].float())
    optimizer = cast(optimizer, after, how)
    lost = 2.0**-16 if (bits, after) == (24, torch.bfloat16) else 0
    torch.testing.assert_close(carried := optimizer.master_params(), exact, rtol=lost, atol=0)

    optimizer.param_groups[0]["lr"] = 0.0
    (entry,) = pushed(optimizer).state.values()
    assert torch.equal(optimizer.master_params()[0], carried[0])
    kept = {
        torch.float16: {"master"},
        torch.bfloat16: {"remainder8" if bits == 24 else "remainder"},
    }
    assert entry.keys() & {"master", "remainder", "remainder8"} == kept.get(after, set())


@pytest.mark.parametrize("dtype", HALVES)
def test_low_bits_are_dropped_once_the_weights_have_been_replaced(dtype):
    (p,) = params = make_params([999], "cpu", dtype)
    step_together(optimizer := fusedopt.AdamW(params, master_weights=True))
    p.data, p.grad = (new := torch.randn(999)).clone(), None
    optimizer.param_groups[0]["lr"] = 0.0
    assert torch.equal(pushed(optimizer).master_params()[0], new)


def test_a_step_that_is_refused_after_a_cast_changes_nothing():
    first, second = params = make_params([99, 99], "cpu", torch.bfloat16)
    step_together(optimizer := fusedopt.AdamW(params, master_weights=True))
    for p in params:
        p.data, p.grad = p.data.float(), None
    second.data = first.data
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="shares memory"):
        pushed(optimizer)
    assert snapshot(optimizer) == before
