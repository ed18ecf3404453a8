"""Which arrays a parameter's state has. Making, checking, loading and reading it all start here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._distributed import misfit
from ..._engine import Group, Rule, Scheme
from .formats import codes, weights

AVERAGE = "ema"

_COMPLEX_OF = {
    torch.float16: torch.complex32,
    torch.float32: torch.complex64,
    torch.float64: torch.complex128,
}
_REAL_OF = {complex_: real for real, complex_ in _COMPLEX_OF.items()}


class StateError(ValueError):
    """State that cannot belong to its parameter. The caller adds which parameter that is."""


class Array(NamedTuple):
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...] | None  # None for an array that is laid out like the parameter.
    device: torch.device
    first: float | Tensor = 0.0
    is_pinned: bool = False


def scheme_for(rule: Rule, options: Group) -> Scheme:
    """From options that have been checked."""
    moments = [each for each in rule.moments if not each.switch or options.get(each.switch)]
    keys = tuple(each.key for each in moments)
    dtype = options.get("state_dtype") if keys else None
    is_coded = dtype == "int8"
    if is_coded and len(rule.code_keys) != len(keys):
        raise ValueError(
            'amsgrad has no 8-bit moments; with it, state_dtype="bfloat16" is the smallest'
        )
    stored_keys = rule.code_keys if is_coded else keys
    bits = options.get("master_bits") or 32
    masters = weights.MASTERS[bits] if options.get("master_weights") else ()
    return Scheme(
        moment_keys=stored_keys,
        block_keys=(codes.HEADERS, codes.LENGTH) if is_coded else (),
        weight_keys=tuple(each.key for each in masters),
        average_key=None if options.get("ema_decay") is None else AVERAGE,
        float_keys=keys if is_coded else (),
        moment_dtype=dtype,
        widens=dtype is None,
        stochastic_rounding=options.get("stochastic_rounding") is not False,
        seed=options.get("seed", 0),
        on_host=options.get("state_device") == "cpu",
        optional_keys=tuple(key for key, each in zip(stored_keys, moments) if each.switch),
        first_moment=next((options[each.first] for each in moments if each.first), 0.0),
        restarts_count=any(options[each.not_at_first] for each in moments if each.not_at_first),
    )


def arrays_of(
    param: Tensor, scheme: Scheme, moment_dtypes: Sequence[torch.dtype] = ()
) -> list[Array]:
    """For a dense parameter. Unless the scheme names a dtype, the moments hold all of those too."""
    arrays = _moment_arrays(param, scheme, [_usual_dtype(param, scheme), *moment_dtypes])
    if extra := weights.format_for(real_of(param.dtype), scheme):
        first = param if extra.starts_as_param else 0.0
        arrays.append(Array(extra.key, like(param, extra.dtype), None, param.device, first))
    if scheme.average_key:
        arrays.append(Array(scheme.average_key, like(param, torch.float32), None, param.device))
    if scheme.on_host and param.is_cuda:
        arrays = [array._replace(device=torch.device("cpu"), is_pinned=True) for array in arrays]
    return arrays


def _moment_arrays(param: Tensor, scheme: Scheme, dtypes: Sequence[torch.dtype]) -> list[Array]:
    device = param.device
    if scheme.block_keys:
        check_can_be_coded(param)
        headers = Array(codes.HEADERS, torch.int64, (codes.block_count(param.numel()),), device)
        arrays = codes.coding_of(scheme.moment_keys).arrays
        return [*(Array(*each, None, device) for each in arrays.items()), headers]
    if scheme.moment_dtype:
        dtypes = [getattr(torch, scheme.moment_dtype)]
    dtype = like(param, reduce(torch.promote_types, map(real_of, dtypes)))
    return [Array(key, dtype, None, device, scheme.first_moment) for key in scheme.moment_keys]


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


def is_same_kind(value: Tensor, param: Tensor) -> bool:
    return value.is_complex() if param.is_complex() else value.is_floating_point()


def as_reals(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _usual_dtype(param: Tensor, scheme: Scheme) -> torch.dtype:
    """Of the moments. In fp16 the square of a small gradient is zero."""
    real = real_of(param.dtype)
    return torch.float32 if real == torch.float16 or weights.format_for(real, scheme) else real


def real_of(dtype: torch.dtype) -> torch.dtype:
    return _REAL_OF.get(dtype, dtype)


def like(param: Tensor, real: torch.dtype) -> torch.dtype:
    if param.is_complex() and real not in _COMPLEX_OF:
        raise StateError(f"it is complex, and state_dtype={real} has no complex form")
    return _COMPLEX_OF[real] if param.is_complex() else real
