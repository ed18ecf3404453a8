"""The form in which an entry is saved: its own, unless somebody is going to cut it up."""

from __future__ import annotations

from collections import OrderedDict
from copy import deepcopy
from typing import Any

from torch import Tensor

from ... import _callers
from ..._distributed import inner, is_distributed, is_dtensor, is_fsdp1s, placed_like
from ..._engine import Entry
from ..state.formats import codes
from ..state.formats.weights import REMAINDER


class _SpreadEntry(dict[str, Any]):
    """Has a header for each element, but a pickle, which nobody can reshard, gets one a block."""

    def __reduce__(self) -> tuple[Any, ...]:
        entry = dict(self)
        shard = inner(codes.first_codes(entry))
        if blocks := codes.as_blocks(entry, shard):
            entry[codes.HEADERS] = blocks[-1]
            entry[codes.LENGTH] = codes.as_length(shard.numel())
            entry = _with_order(entry)
        return OrderedDict, (), None, None, iter(entry.items())  # It loads with weights_only.

    def __copy__(self) -> Entry:
        return _SpreadEntry(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Entry:
        return _SpreadEntry(deepcopy(dict(self), memo))


def saved_form(param: Tensor, entry: Entry, for_any_sharding: bool) -> Entry:
    is_coded = codes.HEADERS in entry and not codes.fault_of(entry)
    if isinstance(entry, codes.CodedEntry):
        entry = dict(entry)
    if is_fsdp1s(param):
        return _in_float32(entry, is_coded)
    if is_coded and for_any_sharding:
        # Whoever trains with 8-bit moments has no room on the GPU for a header for each element,
        # and torch wants all of a state on one device.
        entry = _spread({key: _on_host(key, value) for key, value in entry.items()})
        if _callers.wants_every_key():
            entry[codes.LENGTH] = param.numel()  # An earlier checkpoint's int fits no tensor.
    elif is_coded and is_dtensor(param):
        entry = _SpreadEntry(_spread(entry))
    elif is_coded:
        entry = _with_order(entry)
    remainder = entry.get(REMAINDER.key)
    if for_any_sharding and is_distributed() and isinstance(remainder, Tensor):
        # Neither NCCL nor gloo carries int16.
        entry = {**entry, REMAINDER.key: placed_like(remainder, inner(remainder).float())}
    return entry


def _spread(entry: Entry) -> Entry:
    """One that can be gathered, broadcast, reordered and resharded element by element."""
    headers = codes.spread_headers({**entry, codes.HEADERS: entry[codes.HEADERS].cpu()})
    spread = {**entry, codes.HEADERS: placed_like(codes.first_codes(entry), headers)}
    spread.pop(codes.LENGTH, None)
    return spread


def _with_order(entry: Entry) -> Entry:
    """A file may keep the codes row-major, as safetensors does."""
    shard = inner(codes.first_codes(entry))
    return entry if shard.is_contiguous() else {**entry, codes.ORDER: codes.order_of(shard)}


def _in_float32(entry: Entry, is_coded: bool) -> Entry:
    """FSDP1 takes each array for a piece of a flat one, and all of them for the same dtype."""
    if is_coded:
        entry = {key: _on_host(key, value) for key, value in entry.items()}
        entry = {**codes.floats_of(entry), **entry}
        entry = {key: value for key, value in entry.items() if key not in codes.KEYS}
    arrays = {key: v for key, v in entry.items() if isinstance(v, Tensor) and v.dim()}
    if len({array.dtype for array in arrays.values()}) < 2:
        return entry
    return {**entry, **{key: array.float() for key, array in arrays.items()}}


def _on_host(key: str, value: Any) -> Any:
    is_array = isinstance(value, Tensor) and key != "step"
    return placed_like(value, inner(value).cpu()) if is_array else value
