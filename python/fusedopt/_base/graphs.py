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
        can_replay = hold_for_graph([*aliases, *_tensors_in(outcome)])
        self._can_replay = [*filter(None, self._can_replay), can_replay]


@torch.no_grad()
def load_in_place(pairs: Iterable[tuple[Any, Any]]) -> bool:
    """Has each new group or entry use the old one's tensors. Returns whether all of them fit."""
    written: set[Tensor] = set()
    all_fit = True
    for old, new in pairs:
        if not (isinstance(old, dict) and isinstance(new, dict)):
            continue
        is_group = "params" in old
        for key in old.keys() - {"params"}:
            if key in new:
                new[key] = _written_into(old[key], new[key], written, is_group)
            all_fit &= _ids_in(new.get(key)) == _ids_in(old[key])
    return all_fit


def _written_into(old: Any, new: Any, written: set[Tensor], is_option: bool) -> Any:
    if isinstance(old, (tuple, list)) and type(new) in (tuple, list) and len(old) == len(new):
        return type(new)(_written_into(*pair, written, is_option) for pair in zip(old, new))
    if not isinstance(old, Tensor):
        return new
    value = new
    if is_option and old.numel() == 1 and isinstance(new, (int, float, Tensor)):
        value = torch.as_tensor(new, dtype=old.dtype, device=old.device)
        value = value.reshape(old.shape) if value.numel() == 1 else value
    if not isinstance(value, Tensor) or _form_of(value) != _form_of(old):
        return new
    if old in written:  # Groups share the default rate, but a checkpoint may give each its own.
        return old if torch.equal(old, value) else new
    written.add(old)
    return old.copy_(value)


def _form_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.stride()


def _ids_in(value: Any) -> list[int]:
    return list(map(id, _tensors_in([value])))


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list, dict)):
            yield from _tensors_in(value.values() if isinstance(value, dict) else value)
