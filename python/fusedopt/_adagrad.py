"""Adagrad, as a drop-in for torch's. docs/api.md describes the arguments."""

from __future__ import annotations

from typing import Any

import torch

from ._base import FusedOptimizer, Params, options_among
from ._engine import Group, Scalar, Storage, rules


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad` in one fused kernel, with clipping, master weights and more."""

    _rule = rules.ADAGRAD
    _own_options = ("eps", "initial_accumulator_value", "lr_decay")

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        master_bits: int = 32,
        stochastic_rounding: bool = False,
        seed: int = 0,
        amp_scaling: bool | None = None,
        state_dtype: torch.dtype | str | None = None,
        state_device: torch.device | str | None = None,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, options_among(locals()))
        # torch's makes its state here, and cannot step from a checkpoint that lacks any.
        self._make_state(lambda param: param.requires_grad and not param.is_meta)

    def share_memory(self) -> None:
        for entry in self.state.values():
            entry["sum"].share_memory_()

    def _numbers(self, options: Group) -> dict[str, Any]:
        return {name: options[name] for name in ("lr_decay", "eps", "weight_decay")}

    def _storage(self, group: Group) -> Storage:
        return super()._storage(group)._replace(first_moment=group["initial_accumulator_value"])
