"""Counts are exact, however large they are and whatever torch's default dtype is."""

import pytest
import torch

import fusedopt
from reference import OPTIMIZERS
from runs import ones, pushed, through_a_file


def with_count(optimizer, count):
    saved = pushed(optimizer).state_dict()
    saved["state"][0] = {**saved["state"][0], "step": count}
    optimizer.load_state_dict(saved)
    return optimizer


@pytest.fixture
def _bf16_by_default():
    torch.set_default_dtype(torch.bfloat16)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("start", [2**24 - 2, torch.tensor(2.0**24), 2**40 + 1])
def test_it_goes_on_past_what_float32_can_count(device, kind, start):
    (p,) = params = ones(device=device)
    saved = pushed(with_count(kind(params), start), steps=5).state_dict()
    resumed = kind(params)
    resumed.load_state_dict(through_a_file(saved))
    assert int(pushed(resumed, steps=2).state[p]["step"]) == int(start) + 7


def test_one_that_is_set_by_hand_goes_on(device):
    (p,) = params = ones(device=device)
    optimizer = pushed(fusedopt.AdamW(params))
    optimizer.state[p]["step"].fill_(2**24)
    assert int(pushed(optimizer, steps=3).state[p]["step"]) == 2**24 + 3


def test_the_noise_goes_on_too(device):
    (p,) = params = ones(torch.bfloat16, 4096, device)
    pushed(with_count(fusedopt.Lion(params, lr=1e-4), torch.tensor(2.0**24)), steps=200)
    assert (p == 1).float().mean() < 0.05
    assert (p.float() - 0.98).square().mean().sqrt() < 0.015


@pytest.mark.parametrize("fused", [None, True])
def test_a_small_one_is_saved_as_torch_saves_it(device, fused):
    saved = pushed(fusedopt.AdamW(ones(device=device), fused=fused)).state_dict()
    count = saved["state"][0]["step"]
    assert (count.dtype, count.device.type) == (torch.float32, device if fused else "cpu")


@pytest.mark.usefixtures("_bf16_by_default")
def test_an_integer_loads_whole_under_a_bf16_default(device):
    (p,) = params = ones(device=device)
    assert int(pushed(with_count(fusedopt.AdamW(params), 301)).state[p]["step"]) == 302


@pytest.mark.usefixtures("_bf16_by_default")
@pytest.mark.parametrize("capturable", [False, True])
def test_so_does_a_groups_count(device, capturable):
    def run():
        optimizer = fusedopt.apex.FusedAdam(ones(device=device), capturable=capturable)
        saved = pushed(optimizer).state_dict()
        saved["param_groups"][0]["step"] = 300
        optimizer.load_state_dict(saved)
        group = pushed(optimizer).param_groups[0]
        return int(group["step"]), group["params"][0].tolist()

    under_bf16 = run()
    torch.set_default_dtype(torch.float32)
    assert under_bf16 == run()
    assert under_bf16[0] == 301


@pytest.mark.usefixtures("_bf16_by_default")
def test_and_a_remainder_is_narrowed_exactly():
    (p,) = params = ones(torch.bfloat16, 4)
    wide = pushed(fusedopt.AdamW(params, master_weights=True))
    wide.state[p]["remainder"].copy_(torch.tensor([25730, -25730, 127, 129]))
    narrow = fusedopt.AdamW(params, master_weights=True, master_bits=24)
    narrow.load_state_dict(wide.state_dict())
    assert narrow.state[p]["remainder8"].tolist() == [101, -101, 0, 1]
