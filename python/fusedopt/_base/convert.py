"""Brings an entry from the formats that it has to those that its storage asks for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._distributed import inner, is_dtensor, placed_like, shard_like
from .._engine import Entry, Storage, rules
from .formats import codes, weights
from .slots import StateError, check_like

_FLOATS = rules.ADAM.moments


def converted(param: Tensor, entry: Entry, storage: Storage) -> Entry:
    """A new entry. What it converts stays on its device, which may not be the parameter's."""
    result = dict(entry)
    _convert_remainder(result, storage)
    has_codes = not result.keys().isdisjoint(codes.KEYS)
    if has_codes and (fault := codes.fault_of(result)):
        raise StateError(f"its {fault}")
    blocks = None
    if has_codes:
        check_like(param, codes.CODES[0], result[codes.CODES[0]])
        if storage.block_keys and _placements(result[codes.CODES[0]]) == _placements(param):
            blocks = codes.as_blocks(result, inner(param))
        if blocks is None:
            result.update(zip(_FLOATS, codes.moments_of(result)))
            for key in codes.KEYS:
                del result[key]
    if storage.block_keys and blocks is None and not result.keys().isdisjoint(_FLOATS):
        m, v = (_take_float_shard(param, result, key) for key in _FLOATS)
        blocks = codes.encoded(m, v, inner(param))
    if blocks:
        *each, result[codes.HEADERS] = blocks
        result.update({key: placed_like(param, shard) for key, shard in zip(codes.CODES, each)})
    return result


def _placements(tensor: Tensor) -> object:
    return tensor.placements if is_dtensor(tensor) else None  # type: ignore[attr-defined]


def _take_float_shard(param: Tensor, entry: Entry, key: str) -> Tensor:
    if key not in entry:
        raise StateError(f"its state has only one moment, and no {key}")
    check_like(param, key, moment := entry.pop(key))
    if not moment.is_floating_point():
        raise StateError(f"its {key} is {moment.dtype}")
    return inner(shard_like(param, moment))


def _convert_remainder(entry: Entry, storage: Storage) -> None:
    wide, narrow = weights.REMAINDER.key, weights.BYTE_REMAINDER.key
    if isinstance(entry.get(wide), Tensor) and entry[wide].dtype not in (
        torch.int16,
        torch.float32,
    ):
        del entry[wide]  # torch.optim has loaded it, and cast it to bf16, which leaves nothing.
    if narrow in storage.weight_keys and isinstance(entry.get(wide), Tensor):
        entry[narrow] = _each(entry.pop(wide), lambda r: (r / 256).round().clamp(max=127))
    elif wide in storage.weight_keys and isinstance(entry.get(narrow), Tensor):
        entry[wide] = _each(entry.pop(narrow), lambda r: r.short() * 256)


def _each(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    return placed_like(tensor, change(inner(tensor)))
