"""What Apex's classes share. Its Adam and LAMB keep float32 moments, and a count for each group."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._adam import AdamRule
from .._base import FusedOptimizer, Params
from .._compat import never_compiled
from .._engine import Group, Scalar, Scheme
from .._lamb import LayerwiseOptimizer
from ._attributes import Unserved, option


class ApexOptimizer(FusedOptimizer):
    set_grad_none = option("set_grad_none")
    _dummy_overflow_buf = Unserved()

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if not defaults["differentiable"]:  # torch adds it to the defaults when it loads a state.
            del defaults["differentiable"]
        if defaults.get("master_weights") is False:  # Apex's default, so a checkpoint may decide.
            defaults["master_weights"] = None
        super().__init__(params, defaults)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _scheme(self, options: Group) -> Scheme:
        rounds_at_random = bool(options.get("stochastic_rounding"))  # Apex's own never does.
        return super()._scheme(options)._replace(stochastic_rounding=rounds_at_random)


class ApexAdamRule(ApexOptimizer, AdamRule):
    _own_options = (*LayerwiseOptimizer._own_options, "eps_inside_sqrt", "grad_averaging", "step")
    _fixed_options = (*LayerwiseOptimizer._fixed_options, "state_dtype")

    adam_w_mode = option("decoupled_weight_decay", int)

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if defaults.pop("amsgrad"):
            raise RuntimeError(f"{type(self).__name__} has no AMSGrad; fusedopt.AdamW does")
        rename(defaults, "adam_w_mode", "decoupled_weight_decay")
        super().__init__(params, defaults)

    def _numbers(self, options: Group) -> dict[str, Any]:
        count = options.get("step", 0)
        return {
            **super()._numbers(options),
            "count": (count.double() if isinstance(count, Tensor) else count) + 1.0,
            "grad_averaging": options.get("grad_averaging", True),
        }

    def _scheme(self, options: Group) -> Scheme:
        scheme = super()._scheme(options)
        if scheme.block_keys:
            raise ValueError(
                f"{type(self).__name__} keeps float32 moments; fusedopt.AdamW and fusedopt.LAMB "
                "can keep 8-bit ones"
            )
        return scheme._replace(count_key=None, moment_dtype="float32", widens=False)

    @never_compiled
    def _update(self) -> None:
        for group in self.param_groups:
            if group.get("capturable") and group["params"]:
                count = torch.as_tensor(group.get("step", 0), dtype=torch.int32)
                if count is not group.get("step") or count.device != group["params"][0].device:
                    group["step"] = count.to(group["params"][0].device).reshape(1)
        super()._update()

    def _with_the_update(self, found_inf: Scalar | None) -> Sequence[partial[Any]]:
        advances: list[partial[Any]] = []
        for group in self.param_groups:
            count = group.get("step", 0)
            if not isinstance(count, Tensor):
                advances.append(partial(group.__setitem__, "step", count + (not found_inf)))
            elif isinstance(found_inf, Tensor):
                advances.append(partial(count.add_, (found_inf == 0).to(count.device, count.dtype)))
            else:
                advances.append(partial(count.add_, int(not found_inf)))
        return advances


def rename(defaults: dict[str, Any], apexs: str, ours: str) -> None:
    """`defaults` has our name, so a class that is made from its own defaults is given that one."""
    value = defaults.pop(apexs)
    if defaults[ours] is None:
        defaults[ours] = bool(value) if value in (0, 1) else value
