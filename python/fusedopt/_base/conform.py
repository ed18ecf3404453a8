"""Makes a parameter's state, and fits existing state to its slots."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._distributed import inner, placed_like, shard_like
from .._engine import Entry, Storage, pinned_zeros
from .convert import converted
from .formats import codes, weights
from .memory import NO_MEMORY, lacks_memory
from .slots import Slot, StateError, check_like, like, real_of, slots_of, usual_dtype


@torch.no_grad()
def conformed(
    param: Tensor, entry: Entry, storage: Storage, *, copy: bool = False, foreign: bool = False
) -> Entry:
    """A new entry that the kernels accept. It shares what already fits, unless `copy` is set.

    Moments keep their dtype, unless the storage names one. Those that are `foreign`, or get new
    slots beside them, are widened to what they would have had here.
    """
    dense = inner(param)
    _check_memory(entry)
    result = converted(param, entry, storage)
    _check_whole(result, storage)
    slots = slots_of(dense, storage)
    found = {
        slot.key: _shard_of(param, slot, result[slot.key]) for slot in slots if slot.key in result
    }
    dtypes = [found[key].dtype for key in storage.moment_keys if key in found]
    if foreign or len(found) < len(slots):
        dtypes.append(usual_dtype(dense, storage))

    slots = slots_of(dense, storage, dtypes)
    unfit = [slot for slot in slots if copy or not _fits(dense, slot, found.get(slot.key))]
    for slot, zeros in zip(unfit, _zeros(dense, unfit)):
        if slot.first is dense and slot.key not in found and lacks_memory(dense):
            raise StateError(f"it {NO_MEMORY}")
        found[slot.key] = _filled(zeros, found.get(slot.key, slot.first))
    for slot in slots:
        made = found[slot.key]
        result[slot.key] = placed_like(param, made) if slot.shape is None else made
    if storage.block_keys:
        result[codes.LENGTH] = dense.numel()
    return result


@torch.no_grad()
def master_value(param: Tensor, entry: Entry, storage: Storage) -> Tensor:
    """The weight as the next update will read it."""
    dense = inner(param).detach()
    value = dense.to(like(dense, torch.float32), copy=True)
    extra = weights.format_for(real_of(dense.dtype), storage)
    if extra and extra.key in entry:
        pair = value, inner(entry[extra.key]).to(value.device)
        rounded, stored = map(torch.view_as_real, pair) if dense.is_complex() else pair
        rounded.copy_(extra.join(rounded, stored))
    return placed_like(param, value)


def _check_memory(entry: Entry) -> None:
    for key, value in entry.items():
        if isinstance(value, Tensor) and lacks_memory(inner(value)):
            raise StateError(f"its {key} {NO_MEMORY}")


def _check_whole(entry: Entry, storage: Storage) -> None:
    """AMSGrad's maximum and master weights may be switched on later. The rest comes together."""
    required = [key for key in (*storage.moment_keys[:2], storage.count_key) if key]
    missing = [key for key in required if key not in entry]
    if 0 < len(missing) < len(required):
        raise StateError(f"its state has {', '.join(map(str, entry))} but no {missing[0]}")


def _shard_of(param: Tensor, slot: Slot, value: Any) -> Tensor:
    """This rank's part of what an entry holds for a slot."""
    if slot.shape == ():
        return count_from(value)
    if slot.shape is not None:
        headers: Tensor = value  # Checked with their codes.
        return headers
    check_like(param, slot.key, value)
    is_number = value.is_complex() if param.is_complex() else value.is_floating_point()
    if not is_number and value.dtype != slot.dtype:
        raise StateError(f"its {slot.key} is {value.dtype}")
    return inner(shard_like(param, value))


def count_from(step: Any) -> Tensor:
    count = inner(step).detach() if isinstance(step, Tensor) else step
    if isinstance(count, (int, float)):
        count = torch.tensor(float(count), device="cpu")
    if isinstance(count, Tensor) and count.numel() == 1 and 0 <= count.item() < math.inf:
        return count.reshape(())
    raise StateError(f"its step is {step!r}, not a count")


def _fits(dense: Tensor, slot: Slot, value: Tensor | None) -> bool:
    if value is None or value.is_conj() or value.is_neg():
        return False
    if slot.is_pinned and value.numel() and not value.is_pinned():
        return False
    wanted = slot.dtype, slot.device, _blank(dense, slot, "meta").stride()
    return (value.dtype, value.device, value.stride()) == wanted


def _zeros(dense: Tensor, slots: list[Slot]) -> list[Tensor]:
    models = [_blank(dense, slot, "meta") for slot in slots if slot.is_pinned]
    pinned = iter(pinned_zeros(models, dense.get_device()))
    return [next(pinned) if slot.is_pinned else _blank(dense, slot, slot.device) for slot in slots]


def _blank(dense: Tensor, slot: Slot, device: torch.device | str) -> Tensor:
    if slot.shape is None:
        return torch.zeros_like(dense, dtype=slot.dtype, device=device)
    return torch.zeros(slot.shape, dtype=slot.dtype, device=device)


def _filled(zeros: Tensor, value: float | Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return zeros.copy_(value)
    return zeros.fill_(complex(value, value) if zeros.is_complex() else value) if value else zeros
