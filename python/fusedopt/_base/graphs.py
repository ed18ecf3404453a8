"""What an optimizer owes the CUDA graphs that have captured its step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._distributed import inner
from .._engine import Group, Outcome, State, hold_for_graph

STALE_GRAPH = (
    "a CUDA graph captured state that this optimizer has now replaced. Its replays would update "
    "the old state, so capture it again"
)


def check_capturable(groups: Sequence[Group]) -> None:
    for group in groups:
        if not group.get("capturable"):
            raise RuntimeError(
                "step() was called during a CUDA graph capture, but the optimizer was not made "
                "with capturable=True"
            )
        if any(tensor.is_cpu for tensor in _tensors_in([group["lr"], group.get("betas")])):
            raise RuntimeError(
                "a CUDA graph cannot follow a tensor lr or beta that is on the CPU; "
                "make it on the parameters' device"
            )
        if any(param.is_cpu and param.grad is not None for param in group["params"]):
            raise RuntimeError("a CUDA graph cannot update parameters that are on the CPU")


class Graphs:
    def __init__(self) -> None:
        self._can_replay: list[object] = []

    def __bool__(self) -> bool:
        return any(self._can_replay)

    def hold(self, groups: Sequence[Group], state: State, outcome: Outcome) -> None:
        """During a capture. Aliases keep the memory even if a tensor's `.data` is rebound."""
        aliases = [inner(tensor).detach() for tensor in _tensors_in([groups, [*state.values()]])]
        self._can_replay.append(hold_for_graph([*aliases, *_tensors_in(outcome)]))


@torch.no_grad()
def load_in_place(pairs: Iterable[tuple[dict[str, Any], dict[str, Any]]]) -> bool:
    """Has each new group or entry use the old one's tensors. Returns whether all of them fit."""
    all_fit = True
    for old, new in pairs:
        for key in old.keys() - {"params"}:
            if not any(tensor.is_cuda for tensor in _tensors_in([old[key]])):
                continue
            if key in new:
                new[key] = _written_into(old[key], new[key])
            kept = list(map(id, _tensors_in([new.get(key)])))
            all_fit &= kept == list(map(id, _tensors_in([old[key]])))
    return all_fit


def _written_into(old: Any, new: Any) -> Any:
    if isinstance(old, (tuple, list)) and isinstance(new, (tuple, list)) and len(old) == len(new):
        return type(new)(map(_written_into, old, new))
    if isinstance(old, Tensor) and isinstance(new, (int, float)):
        return old.fill_(new)
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if old.numel() == new.numel() == 1 and old.is_floating_point() == new.is_floating_point():
            return old.copy_(new.reshape(old.shape))
        if (old.shape, old.dtype, old.stride()) == (new.shape, new.dtype, new.stride()):
            return old.copy_(new)
    return new


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list, dict)):
            yield from _tensors_in(value.values() if isinstance(value, dict) else value)
