"""fused_lamb. It corrects the step size in place of the moments, and bounds the trust ratio."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._engine import Scalar, Settings, rules
from .._kernels import update
from .adam import SCHEME, columns_for
from .base import Op


def lamb_settings(
    step: Any,
    betas: Sequence[float],
    eps: float,
    decay: float,
    corrects: object,
    bounds: tuple[float, float],
    eps_mode: int,
) -> Settings:
    beta1, beta2 = betas
    return rules.LAMB.settings(
        SCHEME,
        count=float(step),
        beta1=float(beta1),
        beta2=float(beta2),
        eps=float(eps),
        weight_decay=float(decay or 0),
        correct_moments=0.0,
        correct_rate=float(bool(corrects)),
        min_ratio=float(bounds[0]),
        max_ratio=float(bounds[1]),
        eps_inside_sqrt=float(eps_mode == 0),
    )


def is_16_bit_copy(tensor: Tensor) -> bool:
    """An empty or a float32 tensor means that no copy is wanted."""
    return tensor.element_size() == 2 and tensor.numel() > 0


class FusedLambOp(Op):
    name = "fused_lamb"

    def lamb(
        self,
        param: Tensor,
        copy: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        grad: Tensor,
        lr: Scalar,
        beta1: float,
        beta2: float,
        max_coeff: float,
        min_coeff: float,
        eps: float,
        grad_scale: Scalar,
        step: int,
        eps_mode: int,
        bias_correction: int,
        weight_decay: float,
        /,
    ) -> Tensor | None:
        """Returns the trust ratio."""
        betas, bounds = (beta1, beta2), (min_coeff, max_coeff)
        settings = lamb_settings(step, betas, eps, weight_decay, bias_correction, bounds, eps_mode)
        wanted_copy = copy if is_16_bit_copy(copy) else None
        columns = columns_for(param, grad, exp_avg, exp_avg_sq, wanted_copy)
        return update(lr, settings, columns, grad_scale).trust_ratios
