"""Brings an entry from the formats that it has to those that its scheme asks for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._distributed import inner, is_dtensor, placed_like, shard_like
from ..._engine import Entry, Scheme
from .arrays import StateError, check_like
from .formats import codes, weights


def converted(param: Tensor, entry: Entry, scheme: Scheme) -> Entry:
    """A new entry. What it converts stays on its device, which may not be the parameter's."""
    result = dict(entry)
    _convert_remainder(result, scheme)
    blocks = None
    if not result.keys().isdisjoint(codes.KEYS):
        if fault := codes.fault_of(result):
            raise StateError(f"its {fault}")
        coding = codes.coding_of(result)
        check_like(param, coding.keys[0], coded := result[coding.keys[0]])
        stays_coded = coding.keys == scheme.moment_keys and result.keys().isdisjoint(coding.floats)
        if stays_coded and _placements(coded) == _placements(param):
            blocks = codes.as_blocks(result, inner(param))
        if blocks is None:
            # A moment that the user has assigned beside the codes takes the place of its own.
            result = {**codes.floats_of(result), **result}
        for key in codes.KEYS:
            result.pop(key, None)
    if blocks is None and not result.keys().isdisjoint(scheme.float_keys):
        moments = [_take_float_shard(param, result, key) for key in scheme.float_keys]
        blocks = codes.encoded(codes.coding_of(scheme.moment_keys), moments, inner(param))
    if blocks:
        *shards, result[codes.HEADERS] = blocks
        result.update(zip(scheme.moment_keys, (placed_like(param, each) for each in shards)))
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


def _convert_remainder(entry: Entry, scheme: Scheme) -> None:
    wide, narrow = weights.REMAINDER.key, weights.BYTE_REMAINDER.key
    if isinstance(entry.get(wide), Tensor) and entry[wide].dtype not in (
        torch.int16,
        torch.float32,
    ):
        del entry[wide]  # torch.optim has loaded it, and cast it to bf16, which leaves nothing.
    if narrow in scheme.weight_keys and isinstance(entry.get(wide), Tensor):
        entry[narrow] = _each(entry.pop(wide), lambda r: (r.float() / 256).round().clamp(max=127))
    elif wide in scheme.weight_keys and isinstance(entry.get(narrow), Tensor):
        entry[wide] = _each(entry.pop(narrow), lambda r: r.short() * 256)


def _each(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    return placed_like(tensor, change(inner(tensor)))
