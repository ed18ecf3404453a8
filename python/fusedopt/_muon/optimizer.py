"""The class. docs/muon.md describes the arguments."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch

from .._adam import AdamRule
from .._base import Params, Stages, checked, options_among
from .._engine import Group, Rule, Scalar, describe, rules
from .matrices import Cutter, is_muon
from .stages import MuonStages

_OF_ADAMW = {"betas": (0.9, 0.95), "eps": 1e-8}


class Muon(AdamRule):
    """Moves each matrix along its momentum, made nearly orthogonal.

    It is for the hidden layers. Give embeddings, the output layer and all vectors a group with
    `use_muon=False`, which is AdamW. `fusedopt.muon_groups` does that.
    """

    _rule = rules.MUON
    _own_options = (*rules.MUON.marks, *AdamRule._own_options, "use_muon", "flatten", "row_parts")
    _fixed_options = ("use_muon",)

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | str = (
            3.4445,
            -4.775,
            2.0315,
        ),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not is_muon(param_group):
            for key, value in _OF_ADAMW.items():
                param_group.setdefault(key, value)
        super().add_param_group(param_group)

    def _accept(self, group: Group, defaults: Group) -> None:
        super()._accept(group, defaults)
        if not is_muon(group):
            return
        options = checked(group)
        self._numbers(options)
        cutter = Cutter(options)
        for param in group.get("params", ()):
            try:
                cutter.cut(param)
            except ValueError as error:
                raise ValueError(
                    f"Muon cannot take a parameter ({describe(param)}): {error}"
                ) from None

    def _rule_of(self, group: Group) -> Rule:
        return rules.MUON if is_muon(group) else rules.ADAM

    def _numbers(self, options: Group) -> dict[str, Any]:
        if not is_muon(options):
            return super()._numbers({**_OF_ADAMW, **options})
        if options["momentum"] >= 1:
            raise ValueError(f"Muon's momentum must be below 1, not {options['momentum']}")
        return {"momentum": options["momentum"], "nesterov": bool(options["nesterov"])}

    def _stages(self, params: list[list[Any]], applied: Container[int]) -> Stages:
        return MuonStages(self.param_groups, params, applied, self._updater.warn_once)
