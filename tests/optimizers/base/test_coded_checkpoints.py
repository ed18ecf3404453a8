import copy
from functools import partial
from pathlib import Path

import pytest
import torch

import fusedopt
from fusedopt._base.state.formats import codes
from reference import assert_within_a_code
from runs import (
    SHAPES,
    clones,
    give_grads,
    make_params,
    params_of,
    snapshot,
    step_together,
    through_a_file,
)

CODES = "exp_avg_codes", "exp_avg_sq_codes"


@pytest.mark.parametrize("source", [torch.optim.AdamW, fusedopt.AdamW])
def test_a_float_checkpoint_is_narrowed(device, source):
    step_together(source := source(make_params([*SHAPES, 0, 1_100_000], device)))
    target = fusedopt.AdamW(clones(params_of(source)), state_dtype="int8")
    target.load_state_dict(through_a_file(source.state_dict()))
    for p, saved in zip(params_of(target), source.state.values()):
        assert target.state[p].keys() == {*CODES, codes.HEADERS, codes.LENGTH, "step"}
        assert_within_a_code(target.state[p], saved["exp_avg"], saved["exp_avg_sq"])
    step_together(source, target, steps=1)
    torch.testing.assert_close(params_of(target), params_of(source), rtol=0, atol=3e-5)


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (fusedopt.AdamW, partial(fusedopt.AdamW, state_dtype=torch.float32)),
        (fusedopt.AdamW, fusedopt.apex.FusedAdam),
        (fusedopt.LAMB, fusedopt.apex.FusedLAMB),
    ],
)
def test_an_8_bit_checkpoint_is_widened_for_float_moments(device, saver, loader):
    step_together(source := saver(make_params(SHAPES, device), state_dtype="int8"))
    target = loader(clones(params_of(source)))
    target.load_state_dict(through_a_file(source.state_dict()))
    assert all(e.keys() - {"step"} == {"exp_avg", "exp_avg_sq"} for e in target.state.values())
    step_together(source, target, steps=1)
    torch.testing.assert_close(params_of(target), params_of(source))


@pytest.mark.parametrize(("saved", "loaded"), [(32, 24), (24, 32)])
def test_master_weights_pass_between_24_and_32_bits(device, saved, loaded):
    params = make_params(SHAPES, device, torch.bfloat16)
    step_together(source := fusedopt.AdamW(params, master_weights=True, master_bits=saved))
    group = {"params": clones(params), "master_bits": loaded}
    target = fusedopt.AdamW([group], master_weights=True)
    target.load_state_dict(through_a_file(source.state_dict()))
    assert len(target.state[group["params"][0]]) == 4
    tolerance = 2**-15 if loaded == 24 else 0
    torch.testing.assert_close(
        target.master_params(), source.master_params(), rtol=tolerance, atol=0
    )


@pytest.mark.parametrize(
    ("options", "version"),
    [({}, 1), ({"state_dtype": "int8"}, 2), ({"master_weights": True, "master_bits": 24}, 2)],
)
def test_only_groups_with_new_slots_are_format_2(options, version):
    first, second = make_params([3, 3], "cpu", torch.bfloat16)
    optimizer = fusedopt.AdamW([{"params": [first], **options}, {"params": [second]}])
    assert [g["fusedopt_format"] for g in optimizer.state_dict()["param_groups"]] == [version, 1]


def test_codes_keep_their_scales_through_any_change_of_layout(device):
    p = torch.randn(8, 6, 11, 9, device=device).contiguous(memory_format=torch.channels_last)
    live = fusedopt.AdamW([p], state_dtype="int8")
    p.grad = torch.randn_like(p) * torch.logspace(0, -3, 9, device=device)
    live.step()
    checkpoint = through_a_file(live.state_dict())
    entry = checkpoint["state"][0]
    entry.update(
        {key: entry[key].contiguous() for key in (*CODES, codes.HEADERS)}
    )  # As safetensors does.
    resumed = fusedopt.AdamW([p.clone()])
    resumed.load_state_dict(checkpoint)
    assert snapshot(resumed) == snapshot(live)

    p.data = p.data.contiguous()
    step_together(live, resumed, steps=1)
    torch.testing.assert_close(params_of(resumed), [p], rtol=0, atol=3e-5)


def cut(length):
    def damage(p, entry):
        p.data = torch.cat([p.data, p.data])[:length]
        entry.update({key: torch.cat([entry[key]] * 2)[:length] for key in CODES})

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p, entry: entry.pop(codes.HEADERS), "no block_scales"),
        (
            lambda p, entry: entry.update({codes.HEADERS: entry[codes.HEADERS].float()}),
            "torch.int64",
        ),
        (cut(299), "cut or grown"),
        (cut(301), "cut or grown"),
        (cut(3), "cut or grown"),
    ],
)
def test_codes_without_their_scales_are_refused(device, damage, message):
    (p,) = make_params([300], device)
    step_together(optimizer := fusedopt.AdamW([p], state_dtype="int8"))
    damage(p, optimizer.state[p])
    give_grads([p])
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert snapshot(optimizer) == before


def test_torch_cannot_mistake_codes_for_moments():
    step_together(source := fusedopt.AdamW(make_params([5], "cpu"), state_dtype="int8"))
    target = torch.optim.AdamW(params_of(source))
    target.load_state_dict(source.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        target.step()


def from_bitsandbytes(device, **options):
    """The file was recorded from bitsandbytes' AdamW8bit, with the step that it took next."""
    path = Path(__file__).parents[2] / "data" / "bitsandbytes-adamw8bit.pt"
    recorded = torch.load(path, weights_only=False)
    params = [p.to(device, copy=True) for p in recorded["params"]]
    for p, grad in zip(params, recorded["next_grads"]):
        p.grad = grad.to(device)
    return recorded, fusedopt.AdamW(params, **options)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_run_of_bitsandbytes_goes_on(device, state_dtype):
    recorded, optimizer = from_bitsandbytes(device, state_dtype=state_dtype)
    optimizer.load_state_dict(recorded["checkpoint"])
    optimizer.step()
    for p, before, after in zip(params_of(optimizer), recorded["params"], recorded["next_params"]):
        assert (p.cpu() - after).norm() < 0.01 * (after - before).norm()


def test_a_second_moment_that_bitsandbytes_rounded_to_zero_does_not_explode():
    recorded, optimizer = from_bitsandbytes("cpu")
    recorded["checkpoint"]["state"][0]["__bnb_optimizer_quant_state__"]["state2"].zero_()
    optimizer.load_state_dict(recorded["checkpoint"])
    p = params_of(optimizer)[0]
    p.grad.zero_()
    optimizer.step()
    assert (p - recorded["params"][0]).abs().max() < 2 * optimizer.param_groups[0]["lr"]
