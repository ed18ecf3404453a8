"""LAMB (You et al., "Large Batch Optimization for Deep Learning", 2020)."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from ._adam import AdamRule
from ._base import Params, options_among
from ._engine import Group, Scalar, rules


class LayerwiseOptimizer(AdamRule):
    """LAMB without its constructor, which Apex spells differently."""

    _rule = rules.LAMB
    _own_options = (*AdamRule._own_options, "always_adapt")
    _fixed_options: ClassVar[tuple[str, ...]] = ("amsgrad", "decoupled_weight_decay")

    def trust_ratios(self) -> Tensor:
        """The last step's ratio for each parameter, in order; 1 for those it did not update."""
        if self._updater.outcome.trust_ratios is None:
            raise RuntimeError("there are no trust ratios before the first step")
        return self._updater.outcome.trust_ratios

    def _numbers(self, options: Group) -> dict[str, Any]:
        numbers = super()._numbers(options)
        if _adapts(options):
            return numbers
        if not any(map(_adapts, self.param_groups)):
            self._updater.warn_once(
                "no group has weight decay, so LAMB adapts no tensor's step and is plain Adam; "
                "set always_adapt=True (use_nvlamb in Apex's class), or use Adam, which is faster"
            )
        return {**numbers, "min_ratio": 1.0, "max_ratio": 1.0}


def _adapts(group: Group) -> bool:
    return bool(group["always_adapt"] or group["weight_decay"])


class LAMB(LayerwiseOptimizer):
    """AdamW whose step for each tensor is scaled by its trust ratio, |weights| / |update|.

    Groups without weight decay take plain Adam steps unless `always_adapt` is set.
    docs/api.md describes the arguments.
    """

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        max_grad_norm: float | None = 1.0,
        bias_correction: bool = True,
        always_adapt: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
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
        super().__init__(params, options_among(locals(), ("foreach", "differentiable", "fused")))
