"""With default settings, no update is too small to count."""

import pytest
import torch

import fusedopt
from reference import OPTIMIZERS
from runs import clones, make_params, ones, pushed, snapshot, step_together, through_a_file

MASTER24 = {"master_weights": True, "master_bits": 24}
NARROW = {
    "bf16": (torch.bfloat16, {}),
    "fp16": (torch.float16, {}),
    "24 bits": (torch.bfloat16, MASTER24),
    "bf16, 8-bit moments": (torch.bfloat16, {"state_dtype": "int8"}),
    "fp16, 8-bit moments": (torch.float16, {"state_dtype": "int8"}),
    "24 bits, 8-bit moments": (torch.bfloat16, {**MASTER24, "state_dtype": "int8"}),
}
CASES = [
    pytest.param(kind, dtype, options, id=f"{kind.__name__}, {name}")
    for kind in OPTIMIZERS[1:]
    for name, (dtype, options) in NARROW.items()
]


def share_of_the_way(kind, dtype, storage, device, gradient, **options):
    start = torch.linspace(1.05, 1.45, 40_000, device=device).to(dtype)
    ours = kind(clones([start]), max_grad_norm=None, **storage, **options)
    exact = kind(clones([start], torch.float64), max_grad_norm=None, **options)
    ends = [pushed(each, gradient, 100).master_params()[0] for each in (ours, exact)]
    return float((ends[0] - start).mean() / (ends[1] - start).mean())


@pytest.mark.parametrize(("kind", "dtype", "storage"), CASES)
def test_weights_near_one_move_at_a_fine_tuning_rate(device, kind, dtype, storage):
    share = share_of_the_way(kind, dtype, storage, device, 1.0, lr=1e-5)
    assert share == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("dtype", "storage"), NARROW.values(), ids=NARROW)
def test_weights_decay(device, dtype, storage):
    share = share_of_the_way(fusedopt.AdamW, dtype, storage, device, 0.0, lr=2e-5, weight_decay=0.1)
    assert share == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("dtype", "storage"), NARROW.values(), ids=NARROW)
def test_false_rounds_to_the_nearest(device, dtype, storage):
    storage = {**storage, "stochastic_rounding": False}
    assert share_of_the_way(fusedopt.AdamW, dtype, storage, device, 1.0, lr=1e-5) == 0


def test_adagrads_bf16_sum_goes_on_growing(device):
    (p,) = params = ones(torch.bfloat16, 4096, device)
    total = pushed(fusedopt.Adagrad(params), 1.0, 1500).state[p]["sum"]
    assert total.dtype == torch.bfloat16
    assert float(total.float().mean()) == pytest.approx(1500, rel=0.01)


@pytest.mark.parametrize("start", [0.0, 3e-7, -5e-5, 2.0**-14, -1.0, 1000.0])
@pytest.mark.parametrize("part", [0.1, -0.3])
def test_fp16_rounds_to_a_neighbour_without_bias(device, start, part):
    p = torch.full((100_000,), start, dtype=torch.float16, device=device)
    gap = max(2.0**-24, 2.0 ** (torch.tensor(abs(start)).log2().floor().item() - 10))
    exact = float(p[0]) - part * gap
    pushed(fusedopt.Lion([p], lr=abs(part) * gap), part)
    assert len(p.float().unique()) == 2
    assert float(p.min()) < exact < float(p.max()) <= float(p.min()) + gap
    assert float(p.double().mean()) == pytest.approx(exact, abs=0.01 * gap)


def test_fp16_keeps_what_is_not_finite_and_never_overflows_by_chance(device):
    values = [65504.0, -65504.0, torch.inf, -torch.inf, torch.nan]
    p = torch.tensor(values, dtype=torch.float16, device=device).repeat(1000)
    before = p.clone()
    p.grad = -p.sign().nan_to_num()
    fusedopt.Lion([p], lr=10.0).step()
    torch.testing.assert_close(p, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("kind", "dtype", "storage"), CASES)
def test_the_noise_is_the_same_after_a_checkpoint_and_with_state_on_the_host(
    device, kind, dtype, storage
):
    params = make_params([(33, 65), 5000], device, dtype)
    step_together(first := kind(params, **storage))
    second = kind(clones(params), state_device="cpu")
    second.load_state_dict(through_a_file(first.state_dict()))
    step_together(first, second)
    assert snapshot(second) == snapshot(first)


@pytest.mark.parametrize("kind", [fusedopt.apex.FusedAdam, fusedopt.apex.FusedLAMB])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_apexs_classes_round_as_apex_does(device, kind, dtype):
    (p,) = params = ones(dtype, 4096, device)
    pushed(kind(params, lr=1e-5), 1.0, 20)
    assert (p == 1).all()


@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.Lion])
def test_moments_without_gradients_end_at_zero_and_not_in_slow_subnormals(kind):
    (p,) = params = ones()
    state = pushed(pushed(kind(params, betas=(0.9, 0.9))), 0.0, 1000).state[p]
    assert all((state[key] == 0).all() for key in kind._rule.keys)
