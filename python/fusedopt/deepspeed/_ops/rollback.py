"""Undoes one float32 step of AdamW, as SuperOffload does after an overflow."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._engine import ROLLBACK_ROLES, roll_back
from .._kernels import check_can_be_copied
from .._signals import signals_deferred


@signals_deferred()
def undo_step(tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
    """As the engine's `roll_back`, but for tensors of any shapes and strides."""
    _check(tensors)
    for role, tensor in zip(ROLLBACK_ROLES, tensors):
        check_can_be_copied(tensors[0], role, tensor, "roll back")
    flats = [tensor.detach().contiguous().view(-1) for tensor in tensors]
    roll_back(flats, numbers)
    for tensor, flat in zip(tensors, flats):
        if not tensor.is_contiguous() and tensor is not tensors[1]:
            tensor.data.copy_(flat.view(tensor.shape))


def _check(tensors: Sequence[Tensor]) -> None:
    for role, tensor in zip(("parameter", "gradient", "exp_avg", "exp_avg_sq"), tensors):
        found = tensor.dtype, tensor.numel(), tensor.device.type
        if found != (torch.float32, tensors[0].numel(), "cpu"):
            raise RuntimeError(
                "adam_rollback takes float32 tensors of one size on the CPU, but the "
                f"{role} has {tensor.numel()} elements of {tensor.dtype} on {tensor.device}."
            )
