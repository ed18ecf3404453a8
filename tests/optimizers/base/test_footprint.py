"""Saving and loading take no more room than the state, and the state is what users take it for."""

import copy
import io

import pytest
import torch

import fusedopt
from fusedopt._base.state.formats import codes
from reference import OPTIMIZERS, RULES
from runs import clones, make_params, ones, pushed, snapshot, step_together, through_a_file

LEAN = {"master_weights": True, "master_bits": 24, "state_dtype": "int8"}
RECIPES = [*((kind, {"master_weights": True}) for kind in OPTIMIZERS), (fusedopt.AdamW, LEAN)]


def addresses(optimizer):
    entries = optimizer.state.values()
    return {value.data_ptr() for entry in entries for value in entry.values() if value.dim()}


def file_size(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return file.tell()


def channels_last(device="cpu"):
    weight = torch.randn(64, 32, 3, 3, device=device).bfloat16()
    return [weight.to(memory_format=torch.channels_last).requires_grad_()]


@pytest.mark.parametrize("state_device", [None, "cpu"])
@pytest.mark.parametrize(("kind", "options"), RECIPES)
def test_its_own_tensors_are_not_copied_and_anothers_are(device, kind, options, state_device):
    params = [*make_params([300], device, torch.bfloat16), *channels_last(device)]
    step_together(optimizer := kind(params, state_device=state_device, **options))
    before, held = snapshot(optimizer), optimizer.state_dict()
    own = addresses(optimizer)
    optimizer.load_state_dict(held)
    assert (addresses(optimizer), snapshot(optimizer)) == (own, before)
    other = kind(params, state_device=state_device, **options)
    other.load_state_dict(held)
    assert addresses(other).isdisjoint(own)


def test_a_checkpoint_that_was_taken_earlier_is_not_written_to():
    optimizer = pushed(fusedopt.AdamW(ones()))
    earlier, other = optimizer.state_dict(), pushed(fusedopt.AdamW(ones()), 5.0).state_dict()
    before = earlier["state"][0]["exp_avg"].clone()
    optimizer.load_state_dict(other)
    assert torch.equal(earlier["state"][0]["exp_avg"], before)


def test_channels_last_is_saved_as_compactly_as_row_major():
    sizes = []
    for params in channels_last(), [channels_last()[0].detach().contiguous().requires_grad_()]:
        sizes.append(file_size(pushed(fusedopt.AdamW(params, **LEAN))))
    assert sizes[0] < sizes[1] + 1000


@pytest.mark.parametrize("is_made_row_major", [False, True])
def test_and_resumes_bit_for_bit_however_the_file_lays_it_out(device, is_made_row_major):
    step_together(source := fusedopt.AdamW(params := channels_last(device), **LEAN))
    saved = through_a_file(source.state_dict())
    if is_made_row_major:
        saved["state"][0] = {key: value.contiguous() for key, value in saved["state"][0].items()}
    target = fusedopt.AdamW(clones(params))
    target.load_state_dict(saved)
    step_together(source, target)
    assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize(("kind", "options"), RECIPES)
def test_each_value_of_the_state_is_a_tensor(kind, options):
    optimizer = pushed(kind(channels_last(), **options))
    for entry in *optimizer.state.values(), *optimizer.state_dict()["state"].values():
        assert all(type(value) is torch.Tensor for value in entry.values())


@pytest.mark.parametrize("state_device", [None, "cpu"])
@pytest.mark.parametrize("through_a_checkpoint", [False, True])
def test_a_moment_that_is_assigned_beside_codes_replaces_its_own(
    device, state_device, through_a_checkpoint
):
    (p,) = params = ones(device=device)
    optimizer = pushed(fusedopt.Adam(params, state_dtype="int8", state_device=state_device))
    before, (_, v) = p.clone(), codes.floats_of(optimizer.state[p]).values()
    optimizer.state[p].update(exp_avg=torch.zeros_like(p))
    if through_a_checkpoint:
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    entry = pushed(optimizer, 0.0).state[p]
    assert torch.equal(p, before)
    assert "exp_avg" not in entry
    torch.testing.assert_close(codes.floats_of(entry)["exp_avg_sq"], v, rtol=0.02, atol=0)


def test_looking_for_one_in_place_names_the_way():
    optimizer = fusedopt.Adam(params := ones(), state_dtype="int8")
    assert not optimizer.state[params[0]]
    loaded = fusedopt.Adam(params)
    loaded.load_state_dict(pushed(optimizer).state_dict())
    for each in optimizer, loaded, copy.deepcopy(optimizer):
        (entry,) = each.state.values()
        with pytest.raises(KeyError, match=r"int8.*get_state.*set_state"):
            entry["exp_avg"].zero_()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_saves_after_other_parameters_were_swapped_in(kind):
    optimizer = kind(ones())
    optimizer.param_groups[0]["params"] = ones(length=7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", pytest.fail)
        (entry,) = pushed(optimizer).state_dict()["state"].values()
    assert entry[RULES[kind][1][0]].shape == (7,)
    assert len(optimizer.state) == 1

    optimizer.param_groups[0]["params"] = ones()
    with pytest.warns(UserWarning, match="no longer in any group"):
        pushed(optimizer).state_dict()
    assert len(optimizer.state) == 2


@pytest.mark.parametrize(
    ("dtype", "key"), [(torch.bfloat16, "remainder"), (torch.float16, "master")]
)
def test_adagrad_shares_its_master_weights_too(dtype, key):
    (p,) = params = ones(dtype)
    optimizer = fusedopt.Adagrad(params, master_weights=True)
    optimizer.share_memory()
    entry = pushed(optimizer).state[p]
    assert entry["sum"].is_shared()
    assert entry[key].is_shared()


def test_entries_that_are_swapped_by_hand_load_swapped(device):
    first, second = params = ones(device=device) + ones(device=device)
    optimizer = fusedopt.AdamW(params)
    step_together(optimizer)
    before = [optimizer.state[p]["exp_avg"].clone() for p in (second, first)]
    saved = optimizer.state_dict()
    optimizer.load_state_dict({**saved, "state": {0: saved["state"][1], 1: saved["state"][0]}})
    torch.testing.assert_close(
        [optimizer.state[p]["exp_avg"] for p in params], before, rtol=0, atol=0
    )


@pytest.mark.filterwarnings("error")
def test_counts_that_were_moved_load_beside_moments_of_zero(device):
    """As Accelerate moves them to the GPU, before Adagrad's first step."""
    optimizer = fusedopt.Adagrad(make_params([(3,)], device))
    saved = optimizer.state_dict()
    saved["state"][0] = {**saved["state"][0], "step": saved["state"][0]["step"].clone()}
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["state"][0]["step"] == 0


def test_counts_that_are_reset_by_hand_load_beside_moments_of_zero():
    first, second = params = ones(torch.bfloat16) + ones(torch.bfloat16)
    first.grad, second.grad = torch.ones_like(first), torch.zeros_like(second)
    (optimizer := fusedopt.Adam(params, master_weights=True)).step()
    saved = optimizer.state_dict()
    for entry in saved["state"].values():
        entry["step"].fill_(0)
    optimizer.load_state_dict(saved)
    assert optimizer.state[first]["step"] == 0
