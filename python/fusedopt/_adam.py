"""Adam and AdamW, as drop-ins for torch's. docs/api.md describes the arguments."""

import torch

from ._base.optimizer import FusedOptimizer, Params, options_among
from ._engine.hyper import Scalar
from ._engine.launch import Rule


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` in one fused kernel, with clipping, master weights and more."""

    _rule = Rule("adam")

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
        master_weights: bool = False,
        stochastic_rounding: bool = False,
        seed: int = 0,
        amp_scaling: bool | None = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(params, options_among(locals()))


class AdamW(FusedOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW` in one fused kernel, with clipping, master weights and more."""

    _rule = Rule("adam")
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
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
        seed: int = 0,
        amp_scaling: bool | None = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(params, {**options_among(locals()), "decoupled_weight_decay": True})
