"""The update rules in float64, and a harness that runs an optimizer beside them.

torch's optimizers are not the oracle: some of their paths are wrong on strided or fp16 input.
"""

import torch

import fusedopt
from fusedopt._base.state.formats import codes
from runs import give_grads, params_of

# Of the arithmetic and one store, relative to a tensor's largest value.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def exact(tensor):
    """A float64 copy, with complex numbers as pairs."""
    tensor = tensor.detach().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().clone()


def adam(p, g, state, group):
    """A rule advances `state`, and returns the direction in which the weights descend."""
    decay, t = group["weight_decay"], state["step"]
    beta1, beta2 = map(float, group["betas"])
    decoupled = group.get("decoupled_weight_decay", True)
    g = g if decoupled else g + decay * p
    m = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * g
    v = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * g * g
    if group.get("amsgrad"):
        v = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], v)
    c1, c2 = (1 - beta1**t, 1 - beta2**t) if group.get("bias_correction", True) else (1, 1)
    return (m / c1) / ((v / c2).sqrt() + group["eps"]) + (decay * p if decoupled else 0)


def lion(p, g, state, group):
    """Where the two terms nearly cancel, rounding decides the sign. That is marked with NaN."""
    beta1, beta2 = map(float, group["betas"])
    old, new = beta1 * state["exp_avg"], (1 - beta1) * g
    state["exp_avg"] = beta2 * state["exp_avg"] + (1 - beta2) * g
    sign = (old + new).sign().masked_fill((old + new).abs() < 1e-5 * new.abs(), torch.nan)
    return sign + group["weight_decay"] * p


def adagrad(p, g, state, group):
    g = g + group["weight_decay"] * p
    total = state["sum"] = state["sum"] + g * g
    return g / (total.sqrt() + group["eps"]) / (1 + (state["step"] - 1) * group["lr_decay"])


def sgd(p, g, state, group):
    g = g + group["weight_decay"] * p
    gain = 1 if state["step"] == 1 else 1 - group["dampening"]
    b = state["momentum_buffer"] = group["momentum"] * state["momentum_buffer"] + gain * g
    return g + group["momentum"] * b if group["nesterov"] else b


class MomentumSGD(fusedopt.SGD):
    """For the tests of what every rule does with its moments."""

    def __init__(self, params, lr=1e-3, momentum=0.9, **options):
        super().__init__(params, lr, momentum, **options)


RULES = {
    fusedopt.Adam: (adam, ["exp_avg", "exp_avg_sq"]),
    fusedopt.AdamW: (adam, ["exp_avg", "exp_avg_sq"]),
    fusedopt.LAMB: (adam, ["exp_avg", "exp_avg_sq"]),
    fusedopt.Lion: (lion, ["exp_avg"]),
    fusedopt.Adagrad: (adagrad, ["sum"]),
    MomentumSGD: (sgd, ["momentum_buffer"]),
}
OPTIMIZERS = list(RULES)


def reference_update(kind, p, g, state, group):
    """Returns the new weights and the trust ratio, and advances `state`."""
    state["step"] += 1
    u = RULES[kind][0](p, -g if group["maximize"] else g, state, group)
    ratio = 1.0
    adapts = kind is fusedopt.LAMB and (group["weight_decay"] != 0 or group["always_adapt"])
    if adapts and p.norm() > 0 and u.norm() > 0:
        ratio = float(p.norm() / u.norm())
    return p - float(group["lr"]) * ratio * u, ratio


def assert_close(actual, expected, before, tolerance, what):
    """Relative to the value before as well, since the terms of an update can cancel."""
    if expected.numel():
        error = float((exact(actual).to(expected.device) - expected).abs().max())
        size = float(torch.maximum(expected.abs(), before.abs()).max())
        assert error <= tolerance * size + 1e-30, f"{what} is off by {error}"


def tolerance_of(*tensors, stochastic=False):
    worst = max(TOLERANCES[t.real.dtype if t.is_complex() else t.dtype] for t in tensors)
    return 2 * worst if stochastic else worst


def checked_step(optimizer, grad_scale=1.0, step=None):
    """Takes a step, and compares all that it writes with the rule applied to the state before."""
    layerwise = isinstance(optimizer, fusedopt.LAMB)
    moments = RULES[type(optimizer)][1]
    slots = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    masters = optimizer.master_params()
    grads = {p: exact(p.grad) for p, _ in slots if p.grad is not None}
    norm = sum(float((g / grad_scale).square().sum()) for g in grads.values()) ** 0.5
    expected = []
    for (p, group), master in zip(slots, masters):
        was_cast = not {"remainder", "remainder8", "master"}.isdisjoint(optimizer.state.get(p, {}))
        mastered = group["master_weights"] and (p.element_size() == 2 or was_cast)
        weights, ratio, state = exact(master if mastered else p), 1.0, {}
        before = {"param": weights}
        if p in grads:
            old = optimizer.state.get(p, {})
            keys = moments + ["max_exp_avg_sq"] * bool(group.get("amsgrad"))
            first = torch.full_like(weights, group.get("initial_accumulator_value", 0))
            state = {key: exact(old.get(key, first)).to(p.device) for key in keys}
            before.update(state)
            state["step"] = float(old.get("step", 0))
            clip = min(1, (group["max_grad_norm"] or float("inf")) / (norm + 1e-6))
            g = grads[p] / grad_scale * clip
            weights, ratio = reference_update(type(optimizer), weights, g, state, group)
        expected.append((weights, ratio, state, before, mastered))

    (step or optimizer.step)()

    masters = optimizer.master_params()
    clips = any(group["max_grad_norm"] is not None for group in optimizer.param_groups)
    # The norm is only as precise as the least precise gradient that went into it.
    floor = 3e-6 if clips and any(p.element_size() < 8 or p.is_complex() for p in grads) else 0
    for i, ((p, group), (weights, ratio, state, before, mastered)) in enumerate(
        zip(slots, expected)
    ):
        if p not in grads:
            assert torch.equal(exact(masters[i] if mastered else p), weights)
            continue
        assert torch.equal(exact(p.grad), grads[p]), "a gradient was written"
        actual, stochastic = optimizer.state[p], group["stochastic_rounding"] is not False
        assert float(actual["step"]) == state.pop("step")
        of_state = max(floor, tolerance_of(actual[moments[0]], stochastic=stochastic))
        if p.dtype != torch.float64 and p.dtype != torch.complex128:
            of_state = max(of_state, TOLERANCES[torch.float32])
        for key, value in state.items():
            assert_close(actual[key], value, before[key], of_state, f"{key} {i}")
        value = masters[i] if mastered else p
        # LAMB takes its direction from the moments as they are stored.
        of_weights = max(floor, tolerance_of(value, stochastic=stochastic), of_state * layerwise)
        if isinstance(optimizer, fusedopt.Lion):
            assert weights.isnan().sum() <= 2 + 0.01 * weights.numel()
            weights = torch.where(weights.isnan(), exact(value), weights)
        assert_close(value, weights, before["param"], of_weights, f"parameter {i}")
        if layerwise:
            assert abs(float(optimizer.trust_ratios()[i]) - ratio) <= max(of_state, 3e-6) * ratio
    if clips:
        assert abs(float(optimizer.grad_norm) - norm) <= 2e-6 * norm


def run_checked(optimizer, steps=3):
    for _ in range(steps):
        give_grads(params_of(optimizer))
        checked_step(optimizer)


def assert_within_a_code(coded, m, v):
    """v is within an eighth of a binade, and m / sqrt(v) within a step of its block's."""
    coded_m, coded_v = codes.floats_of(coded).values() if isinstance(coded, dict) else coded
    if v.numel():
        assert ((coded_v - v).abs() <= v / 7 + v.max() * 2**-30).all()  # The grid has a bottom.
        spread = coded_v.sqrt()
        assert ((coded_m - m).abs() <= spread * (m / spread).nan_to_num().abs().max() / 125).all()
