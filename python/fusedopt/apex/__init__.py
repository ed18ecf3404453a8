"""Apex's FusedAdam, FusedLAMB and FusedSGD over fusedopt's kernels: only the import line changes.

They have Apex's arguments, defaults, attributes and checkpoints. docs/apex.md has the differences.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._base import Params, options_among
from .._compat import scaled_by
from .._engine import Group, Scalar
from .._lamb import LayerwiseOptimizer
from .._sgd import SgdRule
from ._attributes import Unserved, option
from ._optimizer import ApexAdamRule, ApexOptimizer, rename

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]


class FusedAdam(ApexAdamRule):
    """`apex.optimizers.FusedAdam`. It also takes the keywords that it had in BERT's time."""

    capturable = option("capturable")
    master_weights = option("master_weights")
    multi_tensor_adam = Unserved()
    multi_tensor_adam_capturable = Unserved()
    multi_tensor_adam_capturable_master = Unserved()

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
        *,
        max_grad_norm: float | None = None,
        eps_inside_sqrt: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
        decoupled_weight_decay: bool | None = None,
        differentiable: bool = False,
    ) -> None:
        options = options_among(locals())
        del options["use_mt"]  # Every step is a multi-tensor one.
        if options.pop("amp_scale_adjustment") != 1:
            raise ValueError(
                "amp_scale_adjustment belongs to apex.amp, which fusedopt does not replace. Use "
                "torch.autocast with a GradScaler, and master_weights=True for fp16 parameters."
            )
        if max_grad_norm is None or (isinstance(max_grad_norm, Real) and max_grad_norm <= 0):
            del options["max_grad_norm"]  # Scripts pass -1 for none.
        if eps_inside_sqrt is False:
            del options["eps_inside_sqrt"]
        super().__init__(params, options)

    @property
    def param_groups_master(self) -> list[dict[str, list[Tensor | None]]]:
        """The master weights, in groups like the parameters'. Those of bf16 ones are copies."""
        if not self.master_weights:
            return [{"params": [None] * len(group["params"])} for group in self.param_groups]
        self._make_state(lambda param: param.dtype == torch.float16)
        copies = iter(self.master_params())
        return [
            {"params": [self._master_of(param, next(copies)) for param in group["params"]]}
            for group in self.param_groups
        ]

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: object = None,
        output_params: object = None,
        scale: object = None,
        grad_norms: object = None,
        **scaling: Any,
    ) -> Any:
        """It also takes `grad_scaler`, which torch warns of wherever a signature names it."""
        if any(each is not None for each in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "step() takes no grads, output_params, scale or grad_norms, as in today's Apex. "
                "In place of FP16_Optimizer, give FusedAdam the fp16 parameters with "
                "master_weights=True, and call step(grad_scaler=scaler) with torch's GradScaler."
            )
        with scaled_by(scaling.pop("grad_scaler", None), self):
            return super().step(closure, **scaling)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if group["capturable"] and group["params"]:
            # Scripts that were written for Apex change it in place between replays.
            device = group["params"][0].device
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device)

    def _master_of(self, param: Tensor, copy: Tensor) -> Tensor:
        if param.dtype == torch.float32:
            return param.detach()
        master: Tensor = self.state.get(param, {}).get("master", copy)
        return master

    def _numbers(self, options: Group) -> dict[str, Any]:
        numbers = super()._numbers(options)
        if options.get("eps_inside_sqrt"):  # That kernel corrected the rate and not the moments.
            corrects = numbers["correct_moments"]
            numbers.update(eps_inside_sqrt=1.0, correct_moments=0.0, correct_rate=corrects)
        return numbers


class FusedLAMB(ApexAdamRule, LayerwiseOptimizer):
    """`apex.optimizers.FusedLAMB`. Unlike Apex's, it leaves the gradients as they are."""

    use_nvlamb = option("always_adapt")
    multi_tensor_lamb = Unserved()
    multi_tensor_l2norm = Unserved()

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
        *,
        always_adapt: bool | None = None,
        decoupled_weight_decay: bool | None = None,
        differentiable: bool = False,
    ) -> None:
        options = options_among(locals())
        rename(options, "use_nvlamb", "always_adapt")
        super().__init__(params, options)


class FusedSGD(ApexOptimizer, SgdRule):
    """`apex.optimizers.FusedSGD`. Its `materialize_master_grads` matters only to apex.amp."""

    _own_options = (*SgdRule._own_options, "wd_after_momentum")

    wd_after_momentum = option("wd_after_momentum")
    materialize_master_grads = option("materialize_master_grads")
    multi_tensor_sgd = Unserved()

    def __init__(
        self,
        params: Params,
        lr: Scalar,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        *,
        master_weights: bool | None = None,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_among(locals()))

    def _numbers(self, options: Group) -> dict[str, Any]:
        is_after = bool(options["wd_after_momentum"])
        return {**super()._numbers(options), "decay_after_momentum": is_after}
