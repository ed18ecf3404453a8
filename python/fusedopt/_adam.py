"""Adam and AdamW, as drop-ins for torch's. docs/api.md describes the arguments."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from ._base import FusedOptimizer, Params, options_among
from ._engine import Group, Scalar, rules


class AdamRule(FusedOptimizer):
    """Adam's numbers, for every class whose options are spelt like torch's or Apex's."""

    _rule = rules.ADAM
    _own_options: ClassVar[tuple[str, ...]] = (
        "amsgrad",
        "betas",
        "bias_correction",
        "decoupled_weight_decay",
        "eps",
    )

    def _numbers(self, options: Group) -> dict[str, Any]:
        beta1, beta2 = options["betas"]
        return {
            "beta1": beta1,
            "beta2": beta2,
            "eps": options["eps"],
            "weight_decay": options["weight_decay"],
            "decoupled": float(bool(options.get("decoupled_weight_decay", True))),
            "correct_moments": float(bool(options.get("bias_correction", True))),
        }


class Adam(AdamRule, torch.optim.Adam):
    """`torch.optim.Adam` in one fused kernel, with clipping, master weights and more."""

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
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


class AdamW(AdamRule, torch.optim.AdamW):
    """`torch.optim.AdamW` in one fused kernel, with clipping, master weights and more."""

    _fixed_options = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = True,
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
        if not decoupled_weight_decay:
            raise ValueError("AdamW's weight decay is decoupled; fusedopt.Adam has the other kind")
        super().__init__(params, options_among(locals()))
