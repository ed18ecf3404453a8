"""SGD, as a drop-in for torch's. docs/api.md describes the arguments."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from ._base import FusedOptimizer, Params, options_among
from ._engine import Group, Scalar, rules


class SgdRule(FusedOptimizer):
    """SGD without its constructor, which Apex spells differently."""

    _rule = rules.SGD
    _own_options: ClassVar[tuple[str, ...]] = ("dampening", "momentum", "nesterov")

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        # As in torch, only the constructor asks this. A schedule may take the momentum to 0.
        if defaults["nesterov"] is True and (not defaults["momentum"] or defaults["dampening"]):
            raise ValueError("Nesterov momentum needs a momentum above 0, and no dampening")
        super().__init__(params, defaults)

    def _numbers(self, options: Group) -> dict[str, Any]:
        numbers = {name: options[name] for name in ("momentum", "dampening", "weight_decay")}
        return {**numbers, "nesterov": bool(options["nesterov"])}


class SGD(SgdRule, torch.optim.SGD):
    """`torch.optim.SGD` in one fused kernel, with clipping, master weights and more."""

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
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
