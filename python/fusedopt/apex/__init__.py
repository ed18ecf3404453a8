"""Apex's FusedAdam and FusedLAMB over fusedopt's kernels: only the import line changes.

They have Apex's arguments, defaults and checkpoints: float32 moments, and one step count per group.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._adam import AdamRule
from .._base import Params, options_among
from .._compat import never_compiled
from .._engine import Group, Scalar, Storage
from .._lamb import LayerwiseOptimizer

__all__ = ["FusedAdam", "FusedLAMB"]


class _ApexOptimizer(AdamRule):
    _own_options = (*LayerwiseOptimizer._own_options, "grad_averaging", "step")
    _fixed_options = ("amsgrad", "decoupled_weight_decay")

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if defaults.pop("amsgrad"):
            raise RuntimeError(f"{type(self).__name__} has no AMSGrad; fusedopt.AdamW does")
        defaults["decoupled_weight_decay"] = bool(defaults.pop("adam_w_mode"))
        super().__init__(params, defaults)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    def _numbers(self, options: Group) -> dict[str, Any]:
        return {
            **super()._numbers(options),
            "count": options.get("step", 0) + 1.0,
            "grad_averaging": options.get("grad_averaging", True),
        }

    def _storage(self, group: Group) -> Storage:
        return super()._storage(group)._replace(count_key=None, moment_dtype="float32")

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


class FusedAdam(_ApexOptimizer):
    """`apex.optimizers.FusedAdam`."""

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        super().__init__(params, options_among(locals()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if group["capturable"] and group["params"]:
            # Scripts that were written for Apex change it in place between replays.
            device = group["params"][0].device
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device)


class FusedLAMB(_ApexOptimizer, LayerwiseOptimizer):
    """`apex.optimizers.FusedLAMB`. Unlike Apex's, it leaves the gradients as they are."""

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        options = options_among(locals())
        options["always_adapt"] = options.pop("use_nvlamb")
        super().__init__(params, options)
