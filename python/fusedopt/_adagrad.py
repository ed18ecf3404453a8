"""Adagrad, as a drop-in for torch's. docs/api.md describes the arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._base import FusedOptimizer, Params, options_among, strays_in
from ._compat import RELEASE
from ._engine import Group, Scalar, rules


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad` in one fused kernel, with clipping, master weights and more."""

    _rule = rules.ADAGRAD
    _own_options = ("eps", "initial_accumulator_value", "lr_decay")
    _made_ahead = False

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
        self._complete_state()

    def share_memory(self) -> None:
        self._complete_state()
        for entry in self.state.values():
            for key in entry.keys() - {"step"}:
                if isinstance(entry[key], Tensor):
                    entry[key].share_memory_()

    def state_dict(self) -> dict[str, Any]:
        self._complete_state()
        return super().state_dict()

    def zero_grad(self, set_to_none: bool = RELEASE >= (2, 0)) -> None:
        if self._made_ahead:
            self._forget_strays()
        super().zero_grad(set_to_none)

    def _numbers(self, options: Group) -> dict[str, Any]:
        return {name: options[name] for name in ("lr_decay", "eps", "weight_decay")}

    def _complete_state(self) -> None:
        """torch's makes its state at once, and cannot step from a checkpoint that lacks any."""
        self._forget_strays()
        self._make_state(lambda p: p.requires_grad and not p.is_meta and not self.state.get(p))
        self._made_ahead = True

    def _forget_strays(self) -> None:
        """Accelerate swaps other parameters into the groups, which leaves this state unused."""
        for param in strays_in(self.state, self.param_groups):
            if not self.state[param].get("step"):
                del self.state[param]
        self._made_ahead = False
