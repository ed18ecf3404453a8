"""What Apex's classes share: float32 moments, and one step count for each group."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._adam import AdamRule
from .._base import Params
from .._compat import never_compiled
from .._engine import Group, Storage
from .._lamb import LayerwiseOptimizer
from ._attributes import Unserved, option


class ApexOptimizer(AdamRule):
    _own_options = (*LayerwiseOptimizer._own_options, "eps_inside_sqrt", "grad_averaging", "step")
    _fixed_options = (*LayerwiseOptimizer._fixed_options, "state_dtype")

    adam_w_mode = option("decoupled_weight_decay", int)
    set_grad_none = option("set_grad_none")
    _dummy_overflow_buf = Unserved()

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if defaults.pop("amsgrad"):
            raise RuntimeError(f"{type(self).__name__} has no AMSGrad; fusedopt.AdamW does")
        rename(defaults, "adam_w_mode", "decoupled_weight_decay")
        if not defaults["differentiable"]:  # torch adds it to the defaults when it loads a state.
            del defaults["differentiable"]
        super().__init__(params, defaults)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _numbers(self, options: Group) -> dict[str, Any]:
        return {
            **super()._numbers(options),
            "count": options.get("step", 0) + 1.0,
            "grad_averaging": options.get("grad_averaging", True),
        }

    def _storage(self, group: Group) -> Storage:
        storage = super()._storage(group)
        if storage.block_keys:
            raise ValueError(
                f"{type(self).__name__} keeps float32 moments; fusedopt.AdamW and fusedopt.LAMB "
                "can keep 8-bit ones"
            )
        return storage._replace(count_key=None, moment_dtype="float32")

    @never_compiled
    def _update(self) -> None:
        for group in self.param_groups:
            if group.get("capturable") and group["params"]:
                count = torch.as_tensor(group.get("step", 0), dtype=torch.int32)
                if count is not group.get("step") or count.device != group["params"][0].device:
                    group["step"] = count.to(group["params"][0].device).reshape(1)
        super()._update()

    def _on_launch(self) -> None:
        found_inf = getattr(self, "found_inf", None)
        for group in self.param_groups:
            count = group.setdefault("step", 0)
            if isinstance(count, Tensor) and found_inf is not None:
                count += (found_inf == 0).to(count.device, count.dtype)
            elif not found_inf:
                group["step"] += 1


def rename(defaults: dict[str, Any], apexs: str, ours: str) -> None:
    """`defaults` has our name, so a class that is made from its own defaults is given that one."""
    value = defaults.pop(apexs)
    if defaults[ours] is None:
        defaults[ours] = bool(value) if value in (0, 1) else value
