"""Undoes a float32 step of AdamW on the CPU. csrc/kernel/rollback.h has the formula."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import rules
from .backend import current_backend
from .errors import refused_alone
from .settings import Scheme
from .update import Columns, Update

ROLLBACK_ROLES = ("param", "grad", *rules.ADAM.keys)


def roll_back(tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
    """Takes the parameter, its gradient and the moments, all contiguous and alike.

    `numbers` are the step's count, rate, two betas, eps and weight decay.
    """
    # The kernel gets only addresses, so an update's reader has to vouch for them.
    columns = Columns(0, [0], {role: [tensor] for role, tensor in zip(ROLLBACK_ROLES, tensors)})
    settings = rules.ADAM.settings(Scheme(rules.ADAM.keys, count_key=None))
    for _, role, fault in Update([0.0], [settings], columns=[columns]).refusals:
        raise refused_alone(tensors[0], role, fault, "roll back")
    addresses = (tensor.data_ptr() for tensor in tensors)
    current_backend().roll_back(*addresses, tensors[0].numel(), *numbers, torch.get_num_threads())
