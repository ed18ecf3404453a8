"""DeepSpeed's own classes over the served ops."""

import copy
import importlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from fusedopt.deepspeed import _kernels, _steps
from fusedopt.deepspeed._contracts import CONTRACTS
from with_deepspeed.comparison.trajectories import CASES, follow, tensors
from with_deepspeed.environment import before

BY_CLASS = {contract.optimizer: contract for contract in CONTRACTS if contract.optimizer}
ADAMS = ["FusedAdam", "DeepSpeedCPUAdam", "FusedLamb"]
SHAPES = [(7,), (33, 65), (3, 4100), (5,)]


@pytest.fixture(params=BY_CLASS)
def kind(request, classes):
    return classes[request.param]


def place(kind, device):
    return device if BY_CLASS[kind.__name__].on_gpu else "cpu"


def skip_before(release, what):
    if before(release):
        pytest.skip(f"DeepSpeed before {release} has no {what}")


def make_params(device="cpu", dtypes=(torch.float32,), shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator).to(device, dtypes[i % len(dtypes)]).requires_grad_()
        for i, shape in enumerate(shapes)
    ]


def give_grads(params, seed, skip=()):
    generator = torch.Generator().manual_seed(100 + seed)
    for i, p in enumerate(params):
        p.grad = None if i in skip else torch.randn(p.shape, generator=generator).to(p)


def long_way(optimizer, **arguments):
    """DeepSpeed's own loop, which calls the op."""
    _steps.own_step(type(optimizer)).__wrapped__(optimizer, **arguments)


def assert_same(optimizer, other):
    def everything(o):
        return o.state_dict()["state"], [group["params"] for group in o.param_groups]

    torch.testing.assert_close(everything(optimizer), everything(other), rtol=2e-6, atol=1e-7)
    if hasattr(optimizer, "get_lamb_coeffs"):
        assert optimizer.get_lamb_coeffs() == pytest.approx(other.get_lamb_coeffs(), rel=2e-6)


@pytest.fixture
def op_calls():
    """Only an op's own functions make their updates in this module."""
    with mock.patch.object(_kernels, "Update", wraps=_kernels.Update) as spy:
        yield spy


@pytest.mark.parametrize("step", [lambda o: o.step(), long_way], ids=["shortcut", "long way"])
@pytest.mark.parametrize(("case", "contract"), CASES, ids=[c.optimizer for _, c in CASES])
def test_it_follows_deepspeeds_own_kernels(classes, device, case, contract, step):
    assert classes[contract.optimizer]  # Or the test is skipped.
    if contract.op == "cpu_adagrad":
        skip_before("0.19.8", "such decay")
    params = follow(case, contract, device, step)
    for param, expected in zip(params, tensors(case["final"], "cpu")):
        assert (param.cpu() - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize(("name", "move"), [("FusedLion", 1), ("DeepSpeedCPULion", -1)])
def test_lion_moves_a_weight_that_has_no_gradient_as_deepspeeds_does(classes, name, move, device):
    param = torch.zeros(40, device=place(classes[name], device))
    param.grad = torch.zeros_like(param)
    optimizer = classes[name]([param], lr=0.5)
    for _ in range(2):
        optimizer.step()
    assert param.tolist() == 40 * [move]


def test_adagrad_takes_sparse_gradients(classes):
    sparse, dense = (torch.nn.Embedding.from_pretrained(torch.ones(6, 3), False) for _ in range(2))
    sparse.sparse = True
    optimizers = [classes["DeepSpeedCPUAdagrad"](each.parameters()) for each in (sparse, dense)]
    for rows in ([1, 4], [4, 5]):
        for embedding, optimizer in zip((sparse, dense), optimizers):
            embedding.weight.grad = None
            embedding(torch.tensor(rows)).square().sum().backward()
            if embedding is sparse:
                embedding.weight.grad = embedding.weight.grad.coalesce()
            optimizer.step()
    assert torch.equal(sparse.weight, dense.weight)
    assert (sparse.weight[[1, 4, 5]] < 1).all()


@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize(
    ("name", "option"), [("FusedAdam", "adam_w_mode"), ("DeepSpeedCPUAdam", "adamw_mode")]
)
def test_adam_has_both_kinds_of_decay(classes, name, option, decoupled):
    params, expected = make_params(), make_params(dtypes=[torch.float64])
    optimizer = classes[name](params, lr=0.1, weight_decay=0.3, **{option: decoupled})
    oracle = (torch.optim.AdamW if decoupled else torch.optim.Adam)(expected, 0.1, weight_decay=0.3)
    for step in range(3):
        for each in (optimizer, oracle):
            give_grads(each.param_groups[0]["params"], step)
            each.step()
    torch.testing.assert_close(params, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ADAMS, indirect=True)
def test_bias_correction_can_be_off(kind):
    param = torch.ones(4, requires_grad=True)
    options = {"min_coeff": 1.0, "max_coeff": 1.0} if kind.__name__ == "FusedLamb" else {}
    optimizer = kind([param], lr=0.1, betas=(0.5, 0.75), eps=0, bias_correction=False, **options)
    for _ in range(2):
        param.grad = torch.ones(4)
        optimizer.step()
    assert param.tolist() == pytest.approx(4 * [1 - 0.1 * (0.5 / 0.25**0.5 + 0.75 / 0.4375**0.5)])


@pytest.mark.parametrize(
    "dtypes",
    [[torch.float32], [torch.bfloat16], [torch.float32, torch.bfloat16]],
    ids=["fp32", "bf16", "mixed"],
)
def test_the_shortcut_equals_deepspeeds_loop(kind, device, dtypes):
    if kind.__name__ == "FusedAdam" and torch.bfloat16 in dtypes:
        skip_before("0.9.3", "bf16 in FusedAdam")

    def make():
        params = make_params(place(kind, device), dtypes, SHAPES + SHAPES)
        groups = [{"params": params[:4]}, {"params": params[4:], "lr": 0.3, "weight_decay": 0}]
        return params, kind([*groups, {"params": []}], lr=0.01, weight_decay=0.1)

    (params, optimizer), (others, other) = make(), make()
    # Gaps make the counts differ, and move the one that FusedAdam reads.
    for step, skip in enumerate([[1], [], [3], [0, 7], range(4), [], range(8), []]):
        give_grads(params, step, skip)
        give_grads(others, step, skip)
        optimizer.step()
        long_way(other)
        assert_same(optimizer, other)
        assert optimizer.state_dict()["param_groups"] == other.state_dict()["param_groups"]


def test_a_rate_below_zero_is_taken_as_in_deepspeed(kind):
    """LinearLR with end_factor=0 often ends on one, by rounding."""
    down, up = torch.ones(2, 4).unbind()
    for param, rate in ((down, 0.125), (up, -0.125)):
        optimizer = kind([param])
        param.grad = torch.ones(4)
        for lr in (0.0, -3e-20, rate):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
    assert (down < 1).all()
    torch.testing.assert_close(up - 1, 1 - down)


@pytest.mark.parametrize("step", [lambda o: o.step(), long_way], ids=["shortcut", "long way"])
@pytest.mark.parametrize("name", ["FusedAdam", "DeepSpeedCPUAdam"])
def test_adam_takes_numbers_out_of_the_usual_ranges(classes, name, step):
    """OneCycle's decay takes beta1 above 1. Only the op for the GPU applies a negative decay."""
    param, expected, m, v = torch.ones(4), 1.0, 0.0, 0.0
    param.grad = torch.full((4,), 2.0)
    optimizer = classes[name]([param], lr=0.1, eps=-0.5, weight_decay=-0.25)
    for count, beta1 in enumerate([0.9, 1.25, -0.5], 1):
        optimizer.param_groups[0]["betas"] = (beta1, 0.5)
        step(optimizer)
        m, v = beta1 * m + (1 - beta1) * 2, 0.5 * v + 0.5 * 4
        direction = m / (1 - beta1**count) / ((v / (1 - 0.5**count)) ** 0.5 - 0.5)
        expected -= 0.1 * (direction - 0.25 * expected * (name == "FusedAdam"))
    assert param.tolist() == pytest.approx(4 * [expected], rel=1e-5)


@pytest.mark.parametrize(
    "number",
    [-1, 0, 1, 2.5, float("inf"), float("nan"), np.float32(0.5), torch.tensor(0.5)],
    ids=repr,
)
def test_no_number_is_refused(kind, number):
    params = make_params(shapes=[(7,)])
    optimizer = kind(params)
    group = optimizer.param_groups[0]
    group.update(lr=number, betas=(number, number), eps=number, weight_decay=number)
    give_grads(params, 0)
    for _ in range(2):
        optimizer.step()
    counter = (
        group if kind.__name__ == "FusedAdam" and before("0.6.5") else optimizer.state[params[0]]
    )
    assert counter["step"] == 2


def test_an_ordinary_step_is_one_batch(kind, device, op_calls):
    if kind.__name__ == "FusedAdam":
        skip_before("0.6.5", "step that the shortcut equals")
    params = make_params(place(kind, device))
    optimizer = kind(params)
    give_grads(params, 0)
    optimizer.step()
    assert op_calls.called
    op_calls.reset_mock()
    optimizer.step()
    assert not op_calls.called


def test_closures_and_hooks_run_once(kind):
    params, events = make_params(), []
    optimizer = kind(params)
    if has_hooks := hasattr(optimizer, "register_step_post_hook"):
        optimizer.register_step_post_hook(lambda *_: events.append("hook"))

    def closure():
        events.append("closure")
        loss = sum(p.sum() for p in params)
        loss.backward()
        return loss

    for _ in range(2):
        assert optimizer.step(closure).dim() == 0
    assert events == 2 * (["closure", "hook"] if has_hooks else ["closure"])


def test_a_step_may_come_between_forward_and_backward(kind):
    params = make_params()
    optimizer = kind(params)
    for step in range(2):
        give_grads(params, step)
        loss = params[0].square().sum()
        optimizer.step()
        (grad,) = torch.autograd.grad(loss, params[0])
        torch.testing.assert_close(grad, 2 * params[0])


def test_a_convolutional_net_trains_from_a_filter(classes, device):
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 3))
    net.to(device, memory_format=torch.channels_last)[0].bias.requires_grad_(False)
    optimizer = classes["FusedAdam"](filter(lambda p: p.requires_grad, net.parameters()))
    images, losses = torch.randn(2, 3, 16, 16, device=device), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(net(images).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]


def test_loaded_moments_may_be_laid_out_unlike_the_parameter(kind):
    (param,), (turned,) = (make_params(shapes=[(6, 9)]) for _ in range(2))
    optimizer = kind([param])
    give_grads([param], 0)
    optimizer.step()
    turned.data = param.detach().T.contiguous().T
    other = kind([turned])
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for step in (1, 2):
        for p, each in ((param, optimizer), (turned, other)):
            give_grads([p], step)
            each.step()
    assert_same(optimizer, other)


def test_moments_of_the_wrong_size_are_refused(kind):
    params = make_params(shapes=[(8,)])
    optimizer = kind(params)
    give_grads(params, 0)
    optimizer.step()
    key = "exp_avg_sq" if "Adagrad" in kind.__name__ else "exp_avg"
    optimizer.state[params[0]][key] = torch.zeros(4)
    start = params[0].clone()
    with pytest.raises(RuntimeError, match=rf"shape \(8,\).*{key} has another shape"):
        optimizer.step()
    assert torch.equal(params[0], start)


def test_a_parameter_that_is_listed_twice_steps_twice_as_in_deepspeed(classes):
    optimizers = []
    for step in (lambda o: o.step(), long_way):
        params = make_params(shapes=[(50000,)])
        with pytest.warns(UserWarning, match="duplicate"):
            optimizers.append(classes["DeepSpeedCPUAdam"](2 * params))
        for seed in range(3):
            give_grads(params, seed)
            step(optimizers[-1])
    assert_same(*optimizers)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("nested", [True, False])
def test_lamb_takes_scaled_16_bit_gradients_and_writes_copies(
    classes, device, dtype, nested, op_calls
):
    params, expected = make_params(device), make_params(device)
    copies = make_params(device, [dtype])
    optimizer, oracle = (classes["FusedLamb"](each, lr=0.1) for each in (params, expected))
    for step in range(3):
        give_grads(copies, step)
        grads = [p.grad for p in copies]
        for param, grad in zip(expected, grads):
            param.grad = grad.float() / 64
        oracle.step()
        op_calls.reset_mock()
        optimizer.step(
            grads=[grads] if nested else grads,
            output_params=[copies] if nested else copies,
            scale=torch.tensor(64.0, device=device) if nested else 64,
        )
        assert op_calls.called == (step == 0)
        assert_same(optimizer, oracle)
        assert all(torch.equal(c, p.to(dtype)) for c, p in zip(copies, params))


def test_lamb_clips_by_the_norms_that_it_is_given(classes):
    params, expected = make_params(), make_params()
    optimizer = classes["FusedLamb"](params, max_grad_norm=1.0)
    oracle = classes["FusedLamb"](expected)
    for step in range(2):
        give_grads(params, step)
        give_grads(expected, step)
        optimizer.step(grad_norms=[len(params) * [8.0]])
        oracle.step(scale=8.0)
    assert_same(optimizer, oracle)


def test_lamb_reports_its_bounded_coefficients(classes, device):
    params = [torch.full((4,), value, device=device) for value in (0.0, 1e-6, 2.0, 1e6, 3.0)]
    optimizer = classes["FusedLamb"](params, lr=0.0, betas=(0.0, 0.0))
    for _ in range(2):
        for param in params[:-1]:
            param.grad = torch.ones_like(param)
        optimizer.step()
        assert optimizer.get_lamb_coeffs() == pytest.approx([1.0, 0.01, 2.0, 10.0])


def test_offload_can_scale_and_copy_out_through_the_class(classes):
    kind = classes["DeepSpeedCPUAdam"]
    skip_before("0.20.2", "scaled update")
    (param,), (other,), (expected,) = (make_params(shapes=[(1000,)]) for _ in range(3))
    copying, scaling, oracle = kind([param]), kind([other]), kind([expected])
    assert copying.copy_supported()
    assert scaling.grad_scale_supported()
    out = torch.zeros(1000, dtype=torch.bfloat16)
    pieces = (300, lambda _, start, count: out[start : start + count], lambda *_: None)
    for step in range(2):
        for each in (param, other, expected):
            give_grads([each], step)
        expected.grad *= 0.25
        copying.step(grad_scale=0.25, bf16_copy=pieces)
        scaling.step(grad_scale=0.25)
        oracle.step()
    assert_same(copying, oracle)
    assert_same(scaling, oracle)
    assert torch.equal(out, param.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("wide_moments", [True, False])
def test_cpu_adam_takes_16_bit_parameters(classes, dtype, wide_moments):
    skip_before("0.5.0", "16-bit parameters in DeepSpeedCPUAdam")
    params = make_params(dtypes=[dtype])
    expected = [p.detach().float() for p in params]
    optimizer = classes["DeepSpeedCPUAdam"](params, lr=0.5, fp32_optimizer_states=wide_moments)
    oracle = torch.optim.Adam(expected, lr=0.5)
    for param in params + expected:
        param.grad = torch.full_like(param, 2.0)
    for _ in range(2):
        optimizer.step()
        oracle.step()
    assert optimizer.state[params[0]]["exp_avg"].dtype == (torch.float32 if wide_moments else dtype)
    torch.testing.assert_close(params, expected, check_dtype=False, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize(
    "step", [lambda o, c: o.step(None, c), lambda o, c: o.step(fp16_param_groups=c)]
)
@pytest.mark.parametrize("name", ["DeepSpeedCPUAdam", "DeepSpeedCPULion", "DeepSpeedCPUAdagrad"])
def test_an_old_class_writes_the_fp16_weights_that_it_is_given(classes, name, step, device):
    if not before("0.14.3"):
        pytest.skip("DeepSpeed has dropped fp16_param_groups")
    params, copies = make_params(), make_params(device, [torch.float16])
    optimizer = classes[name](params, lr=0.1)
    for seed in range(2):
        give_grads(params, seed)
        step(optimizer, [copies])
        assert all(torch.equal(c.cpu(), p.half()) for c, p in zip(copies, params))


def test_other_ops_are_left_to_deepspeed(ops):
    builder = importlib.import_module("deepspeed.ops.op_builder.transformer").TransformerBuilder
    assert builder.load.__code__.co_filename.startswith(str(Path(ops.__file__).parent))
