import pytest
import torch

import fusedopt
from reference import OPTIMIZERS, checked_step, run_checked
from runs import SHAPES, clones, give_grads, make_params, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:in float16 the second moment")

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [torch.float32, *HALVES, torch.float64]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", HALVES)
def test_master_weights_equal_the_float32_run_bit_for_bit(device, optimizer, dtype):
    narrow = make_params([*SHAPES, 300_001], device, dtype)
    wide = clones(narrow, torch.float32)
    options = {"lr": 1e-4, "weight_decay": 0.1, "max_grad_norm": 1.0}
    mastered, plain = optimizer(narrow, master_weights=True, **options), optimizer(wide, **options)
    for _ in range(12):
        give_grads(narrow, wide)
        mastered.step()
        plain.step()
    for master, p, expected in zip(mastered.master_params(), narrow, wide):
        assert torch.equal(master, expected)
        assert ((p - expected).abs() <= (expected.to(dtype) - expected).abs()).all()


def test_bf16_master_weights_take_14_bytes_a_parameter(device):
    (p,) = make_params([1000], device, torch.bfloat16)
    optimizer = fusedopt.AdamW([p], master_weights=True)
    run_checked(optimizer, steps=1)
    tensors = [p, p.grad, *(t for key, t in optimizer.state[p].items() if key != "step")]
    assert sum(t.numel() * t.element_size() for t in tensors) == 14 * 1000


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [0.0, -0.0, 3.0, torch.inf])
def test_new_weights_are_not_undone_by_stale_masters(device, dtype, value):
    (p,) = make_params([5000], device, dtype)
    optimizer = fusedopt.Adam([p], master_weights=True)
    run_checked(optimizer)
    p.data.fill_(value)
    optimizer.param_groups[0]["lr"] = 0.0
    assert (optimizer.master_params()[0].to(dtype) - value).nan_to_num(0).abs().max() <= 2**-6
    optimizer.step()
    assert (p == value).all()
    assert not optimizer.master_params()[0].isnan().any()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("options", [{}, {"master_weights": True}])
def test_every_16_bit_pattern_survives_a_step_of_zero(device, dtype, options):
    before = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    p = before.clone().requires_grad_()
    p.grad = torch.zeros_like(p)
    fusedopt.Adam([p], lr=0.0, **options).step()
    torch.testing.assert_close(p.data, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_stores_round_to_nearest_even(device, dtype):
    # With beta1 = 0, exp_avg is the gradient. Its low bits are zero, a tie, or just off one.
    upper = torch.arange(-(2**19), 2**19, 3, device=device, dtype=torch.int32) << 12
    grad = torch.cat([upper, upper + 1, upper - 1]).view(torch.float32)
    grad = grad[grad.isfinite()]
    p = torch.zeros_like(grad, requires_grad=True)
    p.grad = grad
    optimizer = fusedopt.Adam([p], betas=(0.0, 0.0), state_dtype=dtype, stochastic_rounding=False)
    optimizer.step()
    assert torch.equal(optimizer.state[p]["exp_avg"], grad.to(dtype))


@pytest.mark.parametrize(
    "options", [{}, {"master_weights": True}, {"stochastic_rounding": True}], ids=str
)
def test_a_nan_gradient_gives_a_nan_weight_there_alone(device, options):
    (p,) = make_params([9000], device, torch.bfloat16)
    p.grad = torch.randn_like(p)
    p.grad.view(torch.int16)[::3] = -1
    optimizer = fusedopt.Adam([p], **options)
    optimizer.step()
    assert torch.equal(p.isnan(), p.grad.isnan())
    assert torch.equal(optimizer.master_params()[0].isnan(), p.grad.isnan())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("size", [0.0, 6e-8, 1e-4])
def test_fp16_with_tiny_gradients_stays_finite(device, optimizer, size):
    (p,) = make_params([100], device, torch.float16)
    p.grad = torch.full_like(p, size)
    checked_step(optimizer([p]))
    assert p.isfinite().all()


def drift(device, state_dtype, steps=50, **options):
    """Weights of 1 that are pushed down by a fortieth of a bf16 step each time."""
    params = [torch.ones(50_000, device=device, dtype=torch.bfloat16) for _ in range(2)]
    optimizer = fusedopt.Adam(params, lr=1e-4, state_dtype=state_dtype, **options)
    for _ in range(steps):
        for p in params:
            p.grad = torch.ones_like(p)
        optimizer.step()
    return [(1 - p.double()) / (steps * 1e-4) for p in params]


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_stochastic_rounding_is_unbiased_where_rounding_to_nearest_stalls(device, state_dtype):
    assert (drift(device, state_dtype, stochastic_rounding=False)[0] == 0).all()
    first, second = drift(device, state_dtype, stochastic_rounding=True)
    # Each of 50 steps moves a weight with probability 1e-4 * 256, if they are independent.
    deviation = ((1 - 0.0256) / (50 * 0.0256)) ** 0.5
    assert abs(first.mean() - 1) < 4 * deviation / 50_000**0.5
    assert abs(first.std() / deviation - 1) < 0.03
    shifted = [(first[by:], first[:-by]) for by in (1, 2, 3, 8, 64, 128, 4096)]
    for a, b in [(first, second), *shifted]:
        assert torch.corrcoef(torch.stack([a, b]))[0, 1].abs() < 0.02


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_stochastic_rounding_depends_on_the_seed_alone(device, state_dtype):
    runs = []
    for torch_seed, seed in enumerate([0, 0, 2**64 - 1]):
        torch.manual_seed(torch_seed)
        runs.append(drift(device, state_dtype, 3, stochastic_rounding=True, seed=seed)[0])
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


def test_stochastic_rounding_lets_bf16_moments_decay(device):
    p = torch.zeros(50_000, device=device, dtype=torch.bfloat16)
    optimizer = fusedopt.Adam([p], stochastic_rounding=True)
    state = optimizer.state[p] = {"step": 9, "exp_avg": p.clone(), "exp_avg_sq": p + 1}
    p.grad = torch.zeros_like(p)
    for _ in range(30):
        optimizer.step()
    assert state["exp_avg_sq"].double().mean().item() == pytest.approx(0.999**30, abs=2e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS[1:])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("grad_dtype", FLOATS)
def test_gradients_of_another_dtype(device, optimizer, dtype, grad_dtype):
    (p,) = make_params([9000], device, dtype)
    p.grad = torch.empty_like(p)
    p.grad.data = torch.randn(9000, device=device).to(grad_dtype)
    checked_step(optimizer([p], lr=0.1, max_grad_norm=1.0))


def test_norms_of_long_tensors_do_not_drift(device):
    # Equal addends all round the same way, which is the worst case for a running sum.
    p = torch.full((100_000,), 0.3, device=device)
    p.grad = torch.full_like(p, 0.1)
    norms = [tensor.double().norm().item() for tensor in (p, p.grad)]
    optimizer = fusedopt.LAMB([p], eps=1e-12, weight_decay=0.1, max_grad_norm=1e3)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(norms[1], rel=1e-6)
    update_norm = (1 + 0.1 * 0.3) * p.numel() ** 0.5
    assert optimizer.trust_ratios().item() == pytest.approx(norms[0] / update_norm, rel=1e-6)


@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB])
@pytest.mark.parametrize("state_dtype", FLOATS)
def test_state_dtype(device, optimizer, state_dtype):
    (p,) = make_params([9000], device)
    optimizer = optimizer([p], state_dtype=state_dtype, betas=(0.5, 0.5), max_grad_norm=None)
    p.grad = torch.rand_like(p) + 1
    checked_step(optimizer)
    assert optimizer.state[p]["exp_avg_sq"].dtype == state_dtype


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_two_runs_give_identical_bits_on_any_number_of_threads(device, optimizer):
    def run(threads):
        torch.manual_seed(0)
        params = make_params([700_001, 5, 90_000], device)
        params += make_params([400_000], device, torch.bfloat16)
        stepper = optimizer(params, max_grad_norm=1.0, stochastic_rounding=True)
        give_grads(params)
        torch.set_num_threads(threads)
        for _ in range(3):
            stepper.step()
        torch.set_num_threads(usual)
        return snapshot(stepper)

    usual = torch.get_num_threads()
    assert run(1) == run(2) == run(7)


def test_float16_state_comes_with_a_warning():
    with pytest.warns(UserWarning, match="rounds to zero"):
        fusedopt.AdamW(make_params([1], "cpu"), state_dtype=torch.float16)
