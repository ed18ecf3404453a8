"""What state a parameter has. Making, checking, loading and reading it all start here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._distributed import misfit
from .._engine import Group, Rule, Storage, rules
from .formats import codes, weights
from .options import device_name, dtype_name, master_bits_of, seed_of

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
    is_pinned: bool = False


def storage_for(rule: Rule, group: Group) -> Storage:
    dtype = dtype_name(group.get("state_dtype"))
    moments = rule.moments + (rule.optional_moments if group.get("amsgrad") else ())
    is_coded = dtype == "int8"
    if is_coded and moments != rules.ADAM.moments:
        raise ValueError(
            "8-bit moments serve Adam, AdamW and LAMB, without amsgrad; "
            'for this optimizer state_dtype="bfloat16" is the smallest'
        )
    masters = weights.MASTERS[master_bits_of(group)] if group.get("master_weights") else ()
    return Storage(
        moment_keys=codes.CODES if is_coded else moments,
        block_keys=(codes.HEADERS, codes.LENGTH) if is_coded else (),
        weight_keys=tuple(each.key for each in masters),
        moment_dtype=dtype,
        stochastic_rounding=bool(group.get("stochastic_rounding")),
        seed=seed_of(group),
        on_host=device_name(group.get("state_device")) == "cpu",
    )


def slots_of(
    param: Tensor, storage: Storage, moment_dtypes: Sequence[torch.dtype] = ()
) -> list[Slot]:
    """For a dense parameter. Unless the storage names a dtype, the moments hold all of those."""
    slots = _moment_slots(param, storage, moment_dtypes or [usual_dtype(param, storage)])
    if extra := weights.format_for(real_of(param.dtype), storage):
        first = param if extra.starts_as_param else 0.0
        slots.append(Slot(extra.key, like(param, extra.dtype), None, param.device, first))
    if storage.on_host and param.is_cuda:
        slots = [slot._replace(device=torch.device("cpu"), is_pinned=True) for slot in slots]
    if storage.count_key:
        # Beside its parameter, so that an update can be skipped without a sync.
        slots.append(Slot(storage.count_key, torch.float32, (), param.device))
    return slots


def _moment_slots(param: Tensor, storage: Storage, dtypes: Sequence[torch.dtype]) -> list[Slot]:
    device = param.device
    if storage.block_keys:
        check_can_be_coded(param)
        headers = Slot(codes.HEADERS, torch.int64, (codes.block_count(param.numel()),), device)
        return [
            *(Slot(*each, None, device) for each in zip(codes.CODES, codes.CODE_DTYPES)),
            headers,
        ]
    if storage.moment_dtype:
        dtypes = [getattr(torch, storage.moment_dtype)]
    dtype = like(param, reduce(torch.promote_types, map(real_of, dtypes)))
    return [Slot(key, dtype, None, device, storage.first_moment) for key in storage.moment_keys]


def check_can_be_coded(param: Tensor) -> None:
    if param.is_complex() or param.dtype == torch.float64:
        raise StateError(f"8-bit moments do not serve a parameter of {param.dtype}")


def check_like(param: Tensor, key: str, value: Any) -> None:
    """That `value` has an element for each of the parameter's."""
    if not isinstance(value, Tensor):
        raise StateError(f"its {key} is a {type(value).__name__}, not a tensor")
    if value.shape != param.shape:
        raise StateError(f"its {key} has the shape {tuple(value.shape)}")
    if value.is_meta or value.layout != torch.strided:
        raise StateError(f"its {key} is a sparse or meta tensor")
    if fault := misfit(value, param):
        raise StateError(f"its {key} {fault}")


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
