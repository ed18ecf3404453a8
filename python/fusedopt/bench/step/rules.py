"""The update rules in float64, with the benchmark's hyperparameters.

Each takes weights, a gradient, moments and a count. It returns the new moments after the direction,
of which the weights lose `LR` times.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from .steps import BETAS, EPS, MOMENTUM, WEIGHT_DECAY

Tensors = tuple[Tensor, ...]
Rule = Callable[[Tensor, Tensor, Sequence[Tensor], float], Tensors]


def corrections(count: float) -> tuple[float, float]:
    return 1 - BETAS[0] ** count, 1 - BETAS[1] ** count


def _adamw(p: Tensor, g: Tensor, moments: Sequence[Tensor], count: float) -> Tensors:
    m = BETAS[0] * moments[0] + (1 - BETAS[0]) * g
    v = BETAS[1] * moments[1] + (1 - BETAS[1]) * g * g
    c1, c2 = corrections(count)
    return (m / c1) / ((v / c2).sqrt() + EPS) + WEIGHT_DECAY * p, m, v


def _lion(p: Tensor, g: Tensor, moments: Sequence[Tensor], count: float) -> Tensors:
    blend = BETAS[0] * moments[0] + (1 - BETAS[0]) * g
    # Where its terms cancel, rounding decides the sign, so no direction is the right one.
    sign = blend.sign().masked_fill(blend.abs() < 1e-6 * g.abs(), float("nan"))
    return sign + WEIGHT_DECAY * p, BETAS[1] * moments[0] + (1 - BETAS[1]) * g


def _adagrad(p: Tensor, g: Tensor, moments: Sequence[Tensor], count: float) -> Tensors:
    g = g + WEIGHT_DECAY * p
    total = moments[0] + g * g
    return g / (total.sqrt() + EPS), total


def _sgd(p: Tensor, g: Tensor, moments: Sequence[Tensor], count: float) -> Tensors:
    buffer = MOMENTUM * moments[0] + g + WEIGHT_DECAY * p
    return buffer, buffer


# LAMB's direction is AdamW's, until it is scaled by a ratio of norms.
RULES: dict[str, Rule] = {
    "AdamW": _adamw,
    "LAMB": _adamw,
    "Lion": _lion,
    "Adagrad": _adagrad,
    "SGD": _sgd,
}
