"""Moves the averages of the parameters that had no gradient, and which no kernel has visited.

Their weights stand still, but their averages go on towards them, as in torch.optim.swa_utils.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from ..._distributed import inner
from ..._engine import Group, Scalar, Settings, State
from ..state import lacks_memory, master_value


def average_idle(
    groups: Sequence[Group],
    settings: Sequence[Settings],
    state: State,
    applied: Container[int],
    found_inf: Scalar | None,
    grad_norm: Tensor | None,
) -> None:
    """The last two say whether the step was skipped, with no wait for the device."""
    for group, (_, _, scheme, _) in zip(groups, settings):
        if not (key := scheme.average_key):
            continue
        for param in [p for p in group["params"] if p.grad is None and id(p) not in applied]:
            entry = state.get(param, {})
            if key in entry and entry[key].shape == param.shape and not lacks_memory(inner(param)):
                weights = inner(master_value(param, entry, scheme))
                _move(inner(entry[key]), weights, 1 - group["ema_decay"], found_inf, grad_norm)


@torch.no_grad()
def _move(
    average: Tensor, weights: Tensor, gain: Scalar, found_inf: Scalar | None, norm: Tensor | None
) -> None:
    def here(number: Scalar) -> Tensor:
        if isinstance(number, Tensor):
            return inner(number).to(average.device, torch.float32).reshape(())
        return torch.full((), number, dtype=torch.float32, device=average.device)

    is_skipped = here(0.0 if found_inf is None else found_inf) != 0
    if norm is not None:
        is_skipped |= ~here(norm).isfinite()
    weights = weights.to(average.device, average.dtype)
    gap = weights - average
    moved = torch.where(gap.isfinite(), average + here(gain) * gap, weights)
    average.copy_(torch.where(is_skipped, average, moved))
