"""What an optimizer owes the CUDA graphs that have captured its step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from ..._distributed import inner
from ..._engine import Group, Outcome, Settings, State, hold_for_graph
from ..options import TENSOR_OPTIONS

STALE_GRAPH = (
    "a CUDA graph captured state or options that this optimizer has now replaced. Its replays "
    "would go on with the old ones, so capture it again"
)
_READ_BY_STAGES = (
    "weight_decay",
    "eps",
    "ns_coefficients",
    "ns_steps",
    "adjust_lr_fn",
    "flatten",
    "row_parts",
)


def check_capturable(groups: Sequence[Group]) -> None:
    for group in groups:
        if not group.get("capturable"):
            raise RuntimeError(
                "step() was called during a CUDA graph capture, but the optimizer was not made "
                "with capturable=True"
            )
        if any(tensor.is_cpu for tensor in _tensors_in([group.get(k) for k in TENSOR_OPTIONS])):
            raise RuntimeError(
                "a CUDA graph cannot follow a tensor lr, beta or ema_decay that is on the CPU; "
                "make it on the parameters' device"
            )
        if any(param.is_cpu and param.grad is not None for param in group["params"]):
            raise RuntimeError("a CUDA graph cannot update parameters that are on the CPU")


class _Capture(NamedTuple):
    can_replay: object  # True until the graph is destroyed.
    params: set[Tensor]
    constants: list[object]  # Of each group.


class Captures:
    def __init__(self) -> None:
        self._captures: list[_Capture] = []

    def __bool__(self) -> bool:
        return bool(self._living())

    def update_any(self, params: Iterable[Tensor]) -> bool:
        return any(not capture.params.isdisjoint(params) for capture in self._living())

    def hold(
        self, groups: Sequence[Group], settings: Sequence[Settings], state: State, outcome: Outcome
    ) -> None:
        """During a capture. Aliases keep the memory even if a tensor's `.data` is rebound."""
        aliases = [inner(tensor).detach() for tensor in _tensors_in([groups, [*state.values()]])]
        capture = _Capture(
            hold_for_graph([*aliases, *_tensors_in(outcome)]),
            {param for group in groups for param in group["params"] if param.grad is not None},
            list(map(_constants, groups, settings)),
        )
        self._captures = [*self._living(), capture]

    def load(
        self,
        optimizer: Optimizer,
        groups: Sequence[Group],
        state: State,
        derive_settings: Callable[[Group], Settings],
    ) -> bool:
        """For the groups and state that are about to replace the optimizer's own. Returns whether
        replays will go on from them."""
        entries = [(entry, state.get(param, {})) for param, entry in optimizer.state.items()]
        all_fit = load_in_place([*zip(optimizer.param_groups, groups), *entries])
        constants = [_constants(group, derive_settings(group)) for group in groups]
        return all_fit and all(
            capture.constants == constants[: len(capture.constants)] for capture in self._living()
        )

    def _living(self) -> list[_Capture]:
        return [capture for capture in self._captures if capture.can_replay]


def _constants(group: Group, settings: Settings) -> object:
    """What a capture bakes into its graph."""
    numbers = [None if isinstance(n, Tensor) else n for n in (group["lr"], *settings.numbers)]
    of_stages = [group.get(name) for name in _READ_BY_STAGES] if settings.rule.has_stages else []
    return numbers, settings.scheme, of_stages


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
