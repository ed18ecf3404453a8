"""What an update reports. It stays on the device, so that the host need not wait for it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


class Outcome(NamedTuple):
    grad_norm: Tensor | None = None
    trust_ratios: Tensor | None = None


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Of updates that were of different parameters."""
    norms = [each.grad_norm for each in outcomes if each.grad_norm is not None]
    ratios = [each.trust_ratios for each in outcomes if each.trust_ratios is not None]
    norm = None
    if norms:
        norm = torch.stack([moved(each, norms[0].device) for each in norms]).double().norm().float()
    return Outcome(norm, joint_ratios(ratios) if ratios else None)


def joint_ratios(each: Sequence[Tensor]) -> Tensor:
    """Each of them has 1 for the parameters of the others."""
    return reduce(lambda total, more: total * moved(more, total.device), each)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    # Only a copy to the host has to wait.
    return (
        tensor if tensor.device == device else tensor.to(device, non_blocking=device.type != "cpu")
    )


def into(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    return old.copy_(new) if old is not None and new is not None and fits(old, new) else new


def fits(old: Tensor | None, new: Tensor | None) -> bool:
    return (
        isinstance(old, Tensor)
        and new is not None
        and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        and old.is_inference() == new.is_inference()
    )
