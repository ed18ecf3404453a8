"""What state a parameter has. Making, checking, loading and reading it all start here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import Group, Rule, Storage
from .formats import weights
from .options import dtype_name

_COMPLEX_OF = {
    torch.float16: torch.complex32,
    torch.float32: torch.complex64,
    torch.float64: torch.complex128,
}
_REAL_OF = {complex_: real for real, complex_ in _COMPLEX_OF.items()}


class StateError(ValueError):
    """State that cannot belong to its parameter. The caller adds which parameter that is."""


class Slot(NamedTuple):
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...] | None  # None for an array that is laid out like the parameter.
    device: torch.device
    first: float | Tensor = 0.0


def storage_for(rule: Rule, group: Group) -> Storage:
    return Storage(
        moment_keys=rule.moments + (rule.optional_moments if group.get("amsgrad") else ()),
        weight_keys=tuple(each.key for each in weights.MASTERS if group.get("master_weights")),
        moment_dtype=dtype_name(group.get("state_dtype")),
        stochastic_rounding=bool(group.get("stochastic_rounding")),
        seed=group.get("seed", 0),
    )


def slots_of(
    param: Tensor, storage: Storage, moment_dtypes: Sequence[torch.dtype] = ()
) -> list[Slot]:
    """For a dense parameter. Unless the storage names a dtype, the moments hold all of those."""
    if storage.moment_dtype:
        real = getattr(torch, storage.moment_dtype)
    else:
        real = reduce(
            torch.promote_types, map(real_of, moment_dtypes or [usual_dtype(param, storage)])
        )
    slots = [
        Slot(key, like(param, real), None, param.device, storage.first_moment)
        for key in storage.moment_keys
    ]
    if extra := weights.format_for(real_of(param.dtype), storage):
        first = param if extra.starts_as_param else 0.0
        slots.append(Slot(extra.key, like(param, extra.dtype), None, param.device, first))
    if storage.count_key:
        # Beside its parameter, so that an update can be skipped without a sync.
        slots.append(Slot(storage.count_key, torch.float32, (), param.device))
    return slots


def usual_dtype(param: Tensor, storage: Storage) -> torch.dtype:
    """Of the moments. In fp16 the square of a small gradient is zero."""
    real = real_of(param.dtype)
    return torch.float32 if real == torch.float16 or weights.format_for(real, storage) else real


def real_of(dtype: torch.dtype) -> torch.dtype:
    return _REAL_OF.get(dtype, dtype)


def like(param: Tensor, real: torch.dtype) -> torch.dtype:
    if param.is_complex() and real not in _COMPLEX_OF:
        raise StateError(f"it is complex, and state_dtype={real} has no complex form")
    return _COMPLEX_OF[real] if param.is_complex() else real
