"""Lion (Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023)."""

from __future__ import annotations

from typing import Any

import torch

from ._base import FusedOptimizer, Params, options_among
from ._engine import Group, Scalar, rules


class Lion(FusedOptimizer):
    """Moves each weight by the sign of its one moment. docs/api.md describes the arguments."""

    _rule = rules.LION
    _own_options = ("betas",)

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-4,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool | None = None,
        master_bits: int | None = None,
        stochastic_rounding: bool | None = None,
        seed: int = 0,
        amp_scaling: bool | None = None,
        state_dtype: torch.dtype | str | None = None,
        state_device: torch.device | str | None = None,
        grad_device: torch.device | str | None = None,
        step_in_backward: bool = False,
        ema_decay: Scalar | None = None,
    ) -> None:
        super().__init__(params, options_among(locals()))

    def _numbers(self, options: Group) -> dict[str, Any]:
        beta1, beta2 = options["betas"]
        return {"beta1": beta1, "beta2": beta2, "weight_decay": options["weight_decay"]}
