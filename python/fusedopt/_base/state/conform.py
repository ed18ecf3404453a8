"""Makes a parameter's state, and fits existing state to its arrays."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Optional

import torch
from torch import Tensor

from ..._distributed import inner, placed_like, shard_like
from ..._engine import NO_MEMORY, Entry, Scheme, lacks_memory, pinned_zeros
from .arrays import Array, StateError, arrays_of, check_like, is_same_kind
from .convert import converted
from .formats import codes

LAST_FLOAT32_COUNT = 2**24

# Gives the tensor that is to hold an array, with the value that was found for it, or else None.
Reuse = Callable[[str, Tensor], Optional[Tensor]]


@torch.no_grad()
def conformed(
    param: Tensor,
    entry: Entry,
    scheme: Scheme,
    reuse: Reuse = lambda _, found: found,
    starts_average: bool = False,
) -> Entry:
    """A new entry that the kernels accept. It shares what `reuse` offers, if that fits.

    Moments keep their dtype unless the scheme names one, or they would start as a wider one. An
    average that is missing stays so unless it `starts_average`, and is then left as zeros.
    """
    dense = inner(param)
    _check_memory(entry)
    result = converted(param, entry, scheme)
    _check_whole(result, scheme)
    if scheme.moment_keys and scheme.moment_keys[0] not in result:
        result.update(_beside_new_moments(param, scheme))
    if scheme.average_key not in result and not starts_average:
        scheme = scheme._replace(average_key=None)
    arrays = arrays_of(dense, scheme)
    found = {a.key: _shard_of(param, a, result[a.key]) for a in arrays if a.key in result}
    if dtypes := [found[key].dtype for key in scheme.moment_keys if key in found]:
        arrays = arrays_of(dense, scheme, dtypes)

    made = {key: reuse(key, value) for key, value in found.items()}
    unfit = [array for array in arrays if not _fits(dense, array, made.get(array.key))]
    for array, zeros in zip(unfit, _zeros(dense, unfit)):
        if array.first is dense and array.key not in found and lacks_memory(dense):
            raise StateError(f"it {NO_MEMORY}")
        made[array.key] = _filled(zeros, found.get(array.key, array.first))
    # The backend finds the scheme's own key objects faster than a checkpoint's equal ones.
    result = {sys.intern(key) if type(key) is str else key: v for key, v in result.items()}
    for array in arrays:
        tensor = made[array.key]
        assert tensor is not None
        result[array.key] = placed_like(param, tensor) if array.shape is None else tensor
    if key := scheme.count_key:
        result[key] = _count_for(dense, result.get(key, 0), partial(reuse, key))
    if not scheme.block_keys:
        return result
    return codes.CodedEntry(result, **{codes.LENGTH: codes.as_length(dense.numel())})


def _beside_new_moments(param: Tensor, scheme: Scheme) -> Entry:
    """What zeros would not do for."""
    entry: Entry = {scheme.count_key: 0} if scheme.count_key and scheme.restarts_count else {}
    if scheme.block_keys and scheme.first_moment:
        first = torch.full_like(inner(param), scheme.first_moment, dtype=torch.float32)
        entry.update(dict.fromkeys(scheme.float_keys, placed_like(param, first)))
    return converted(param, entry, scheme)


def count_from(step: Any) -> float:
    count = inner(step) if isinstance(step, Tensor) else step
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.item()
    if isinstance(count, (int, float)) and 0 <= count < math.inf:
        return count
    raise StateError(f"its step is {step!r}, not a count")


def _count_for(dense: Tensor, step: Any, reuse: Callable[[Tensor], Tensor | None]) -> Tensor:
    """Beside its parameter, so that an update can be skipped without a sync.

    It is torch's float32 only on the CPU, where the backend sees when that would stop counting.
    """
    count = count_from(step)
    dtype = torch.float32 if dense.is_cpu and count < LAST_FLOAT32_COUNT else torch.float64
    kept = reuse(step) if type(step) is Tensor and step.dim() == 0 else None
    form = dtype, dense.device, False
    if kept is not None and kept is step and (kept.dtype, kept.device, kept.is_neg()) == form:
        return kept
    return torch.full((), count, dtype=dtype, device=dense.device)


def _check_memory(entry: Entry) -> None:
    for key, value in entry.items():
        if isinstance(value, Tensor) and lacks_memory(inner(value)):
            raise StateError(f"its {key} {NO_MEMORY}")


def _check_whole(entry: Entry, scheme: Scheme) -> None:
    """Optional moments and master weights may be switched on later. The rest comes together."""
    keys = *scheme.moment_keys, scheme.count_key
    required = [key for key in keys if key and key not in scheme.optional_keys]
    missing = [key for key in required if key not in entry]
    if 0 < len(missing) < len(required):
        raise StateError(f"its state has {', '.join(map(str, entry))} but no {missing[0]}")


def _shard_of(param: Tensor, array: Array, value: Any) -> Tensor:
    """This rank's part of what an entry holds for an array."""
    if array.shape is not None:
        headers: Tensor = value  # Checked with their codes.
        return headers
    check_like(param, array.key, value)
    if not is_same_kind(value, param) and value.dtype != array.dtype:
        raise StateError(f"its {array.key} is {value.dtype}")
    return inner(shard_like(param, value))


def _fits(dense: Tensor, array: Array, value: Tensor | None) -> bool:
    if value is None or value.is_conj() or value.is_neg():
        return False
    if array.is_pinned and value.numel() and not value.is_pinned():
        return False
    wanted = array.dtype, array.device, _blank(dense, array, "meta").stride()
    return (value.dtype, value.device, value.stride()) == wanted


def _zeros(dense: Tensor, arrays: list[Array]) -> list[Tensor]:
    models = [_blank(dense, array, "meta") for array in arrays if array.is_pinned]
    pinned = iter(pinned_zeros(models, dense.get_device()))
    return [
        next(pinned) if array.is_pinned else _blank(dense, array, array.device) for array in arrays
    ]


def _blank(dense: Tensor, array: Array, device: torch.device | str) -> Tensor:
    if array.shape is None:
        return torch.zeros_like(dense, dtype=array.dtype, device=device)
    return torch.zeros(array.shape, dtype=array.dtype, device=device)


def _filled(zeros: Tensor, value: float | Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return zeros.copy_(value)
    return zeros.fill_(complex(value, value) if zeros.is_complex() else value) if value else zeros
