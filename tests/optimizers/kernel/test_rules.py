import importlib
import importlib.util
import sys
import types

import pytest
import torch

import fusedopt
from reference import OPTIMIZERS, checked_step, run_checked
from runs import SHAPES, clones, give_grads, make_params

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64, torch.complex128])
def test_every_dtype(device, optimizer, dtype):
    # A decay that is exact in float32, since a gradient may cancel it.
    run_checked(optimizer(make_params(SHAPES, device, dtype), lr=0.1, weight_decay=0.125))


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (fusedopt.Adam, {"amsgrad": True, "betas": (0.5, 0.1)}),
        (fusedopt.Adam, {"maximize": True, "weight_decay": 0.3}),
        (fusedopt.Adam, {"decoupled_weight_decay": True, "weight_decay": 0.3}),
        (fusedopt.AdamW, {"betas": (0.0, 0.0), "eps": 0.5}),
        (fusedopt.AdamW, {"max_grad_norm": 0.5, "amsgrad": True, "maximize": True}),
        (fusedopt.LAMB, {"bias_correction": False}),
        (fusedopt.LAMB, {"weight_decay": 0}),
        (fusedopt.LAMB, {"weight_decay": 0, "always_adapt": True}),
        (fusedopt.LAMB, {"max_grad_norm": None, "maximize": True}),
        (fusedopt.LAMB, {"max_grad_norm": None, "eps": 0, "betas": (0.9, 0.5)}),
        (fusedopt.Lion, {"betas": (0.3, 0.6), "weight_decay": 0.3, "maximize": True}),
        (fusedopt.Lion, {"max_grad_norm": 0.5}),
        (fusedopt.Adagrad, {"lr_decay": 0.5, "weight_decay": 0.3, "maximize": True}),
        (fusedopt.Adagrad, {"initial_accumulator_value": 2.0, "eps": 0.5, "max_grad_norm": 50.0}),
    ],
)
def test_every_option_acts(device, optimizer, options):
    run_checked(optimizer(make_params(SHAPES, device), lr=0.1, **options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("Adam", "AdamW", "Adagrad")),
        *(
            (name, {"amsgrad": True, "maximize": True, "weight_decay": 0.1})
            for name in ("Adam", "AdamW")
        ),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.complex64, marks=pytest.mark.needs_torch(2, 1))]
)
def test_a_long_run_follows_torch(device, name, options, dtype):
    ours = make_params([(50, 30), (9,)], device, dtype)
    theirs = clones(ours)
    pair = getattr(fusedopt, name)(ours, **options), getattr(torch.optim, name)(theirs, **options)
    for _ in range(100):
        give_grads(ours, theirs)
        for optimizer in pair:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.fixture
def timm_lamb(monkeypatch):
    """Imported past timm's __init__ files, which need torchvision."""
    spec = importlib.util.find_spec("timm") or pytest.skip("needs timm")
    for name, folder in (("bare_timm", ""), ("bare_timm.optim", "/optim")):
        package = types.ModuleType(name)
        package.__path__ = [spec.submodule_search_locations[0] + folder]
        monkeypatch.setitem(sys.modules, name, package)
    return importlib.import_module("bare_timm.optim.lamb").Lamb


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.0, "always_adapt": True}])
def test_lamb_follows_timm(device, options, timm_lamb):
    ours = make_params(SHAPES[1:], device)
    theirs = clones(ours)
    pair = fusedopt.LAMB(ours, lr=0.01, **options), timm_lamb(theirs, lr=0.01, **options)
    for _ in range(10):
        give_grads(ours, theirs)
        for optimizer in pair:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_mixed_dtypes_and_devices_with_absent_gradients(device, optimizer):
    params = [p for where in ("cpu", device) for d in DTYPES for p in make_params([999], where, d)]
    groups = [{"params": params[::2], "lr": 0.3}, {"params": []}, {"params": params[1::2]}]
    optimizer = optimizer(groups, lr=0.1, max_grad_norm=1.0)
    for step in range(6):
        give_grads(params)
        for p in params[step % 3 :: 3]:
            p.grad = None
        checked_step(optimizer)
    assert [int(optimizer.state[p]["step"]) for p in params] == [4] * len(params)


@pytest.mark.parametrize("count", [1e20, 3e38])
def test_a_count_beyond_64_bits_leaves_no_bias_to_correct(device, count):
    params = make_params([100], device)
    give_grads(params)
    results = []
    for each in (1e9, count):
        (p,) = clones(params)
        p.grad = params[0].grad
        optimizer = fusedopt.Adam([p])
        optimizer.step()
        optimizer.state[p]["step"].fill_(each)
        optimizer.step()
        results.append(p)
    assert torch.equal(*results)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_step_without_gradients_makes_no_state(device, optimizer):
    optimizer = optimizer([torch.ones(3, device=device)], max_grad_norm=1.0)
    checked_step(optimizer)
    assert not optimizer.state


def test_lamb_ratio_is_one_for_zero_weights_or_a_zero_update(device):
    zero, still, moving = make_params([100, 100, 100], device)
    zero.data.zero_()
    optimizer = fusedopt.LAMB([zero, still, moving], weight_decay=0, always_adapt=True)
    give_grads([zero, still, moving])
    still.grad.zero_()
    checked_step(optimizer)
    assert optimizer.trust_ratios()[:2].tolist() == [1, 1]
    assert optimizer.trust_ratios()[2] != 1


def test_lion_leaves_a_weight_without_a_gradient_alone_and_passes_nan_on(device):
    p = torch.ones(4, device=device)
    p.grad = torch.tensor([0.0, -0.0, -1e-30, torch.nan], device=device)
    fusedopt.Lion([p], lr=0.5).step()
    assert p[:3].tolist() == [1, 1, 1.5]
    assert p[3].isnan()


@pytest.mark.parametrize(
    ("optimizer", "key"), [(fusedopt.Lion, "exp_avg"), (fusedopt.Adagrad, "sum")]
)
def test_a_rule_with_one_moment_keeps_no_more(device, optimizer, key):
    optimizer = optimizer(params := make_params([5], device))
    run_checked(optimizer)
    assert optimizer.state[params[0]].keys() == {key, "step"}


def test_trust_ratios_need_a_step():
    with pytest.raises(RuntimeError, match="before the first step"):
        fusedopt.LAMB(make_params([3], "cpu")).trust_ratios()
