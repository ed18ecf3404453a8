"""Turns the Trainer's call of `clip_grad_norm_` into a limit for the step that follows it.

That call reads and rewrites every gradient, even if it only logs the norm. With gradients on the
host this takes as long as the step, which can clip for one more read.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._base import FusedOptimizer
from .._compat import RELEASE


def can_clip_better(optimizer: FusedOptimizer, accelerator: Any) -> bool:
    groups = optimizer.param_groups
    # Under these the optimizer sees only a part of the model, and they know how to clip it.
    is_fsdp1 = accelerator.distributed_type == "FSDP" and not getattr(accelerator, "is_fsdp2", 0)
    if is_fsdp1 or accelerator.distributed_type == "DEEPSPEED" or RELEASE < (2, 1):
        return False
    if any(group.get("step_in_backward") for group in groups):
        return False
    # The step unscales the gradients of fp16 weights, which the Trainer's call would refuse to do.
    unscales = accelerator.scaler is not None and optimizer._step_supports_amp_scaling
    return unscales or any(group.get("grad_device") for group in groups)


@contextmanager
def clipping_in_the_step(accelerated: Any, accelerator: Any) -> Iterator[None]:
    """Takes the optimizer in Accelerate's wrapper."""
    if "clip_grad_norm_" in vars(accelerator):  # A tool has put its own kind of clipping there.
        yield
        return
    clipper = _Clipper(accelerated, accelerator)
    accelerator.clip_grad_norm_ = clipper.request
    before = accelerated.optimizer.register_step_pre_hook(clipper.before_step)
    after = accelerated.optimizer.register_step_post_hook(clipper.after_step)
    try:
        with before, after:
            yield
    finally:
        del accelerator.clip_grad_norm_
        clipper.set_limit(None)


class _Clipper:
    """The limit is in the groups only during a step, so a checkpoint neither has nor changes it."""

    def __init__(self, accelerated: Any, accelerator: Any) -> None:
        self._accelerated, self._accelerator = accelerated, accelerator
        self._optimizer: FusedOptimizer = accelerated.optimizer
        self._limit: float | None = None
        self._norm: Tensor | None = None

    def request(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        """Returns a tensor that the step will fill, which is before the Trainer logs it."""
        parameters = list(parameters)
        ours = (param for group in self._optimizer.param_groups for param in group["params"])
        if norm_type != 2 or _with_gradients(parameters) != _with_gradients(ours):
            usual = type(self._accelerator).clip_grad_norm_
            return usual(self._accelerator, parameters, max_norm, norm_type)
        self._limit = max_norm
        # It stays infinite if a GradScaler finds an overflow, and does not call the step.
        self._norm = torch.full((), math.inf, device=self._accelerator.device)
        return self._norm

    def before_step(self, *_: object) -> None:
        self.set_limit(self._limit)

    def after_step(self, *_: object) -> None:
        if self._norm is not None and self._optimizer.grad_norm is not None:
            self._norm.copy_(self._optimizer.grad_norm)
        self._limit = self._norm = None
        self.set_limit(None)
        if getattr(self._optimizer, "found_inf", False):
            # Accelerate takes a step that was called for one that was made, and moves the schedule.
            self._accelerated._accelerate_step_called = False

    def set_limit(self, limit: float | None) -> None:
        """One that was given to the optimizer itself holds as well."""
        limits = filter(None, (limit, self._optimizer.defaults["max_grad_norm"]))
        lowest = min(limits, default=None)
        for group in self._optimizer.param_groups:
            group["max_grad_norm"] = lowest


def _with_gradients(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.grad is not None}
