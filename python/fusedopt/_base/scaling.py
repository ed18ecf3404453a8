"""Tells a GradScaler whether to leave the unscaling and the skipping to the step."""

from __future__ import annotations

import torch
from torch.optim.optimizer import Optimizer

from .._engine import Group


class HandlesScaling:
    """The attribute that GradScaler reads. It is worked out each time, as a model can be cast."""

    def __get__(self, optimizer: Optimizer | None, owner: type) -> bool:
        return optimizer is not None and any(map(_wants_it, optimizer.param_groups))


def _wants_it(group: Group) -> bool:
    if group.get("step_in_backward"):
        return True  # If only to be refused there.
    if group.get("amp_scaling") is not None:
        return bool(group["amp_scaling"])
    # torch refuses to unscale fp16 gradients itself.
    trained = (p for p in group["params"] if p.requires_grad or p.grad is not None)
    has_fp16 = (param.dtype == torch.float16 for param in trained)
    return bool(group.get("fused") or group.get("capturable") or any(has_fp16))
