"""Master weights. Each `join` and `split` mirrors the one in csrc/kernel/weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...._engine import Scheme


class WeightFormat(NamedTuple):
    key: str
    param_dtype: torch.dtype
    dtype: torch.dtype
    starts_as_param: bool  # Or else as zero.
    join: Callable[[Tensor, Tensor], Tensor]  # From the parameter in float32, and this array.
    split: Callable[[Tensor], tuple[Tensor, Tensor]]  # The other way, rounded to the nearest.


def _join_remainder(rounded: Tensor, remainder: Tensor) -> Tensor:
    exact = (rounded.view(torch.int32) + remainder.int()).view(torch.float32)
    return torch.where(exact.isnan() | rounded.isinf(), rounded, exact)


def _join_byte_remainder(rounded: Tensor, remainder: Tensor) -> Tensor:
    return _join_remainder(rounded, remainder.int() * 256)


def _join_master(rounded: Tensor, exact: Tensor) -> Tensor:
    return torch.where(exact.half() == rounded, exact, rounded)


def _split_remainder(exact: Tensor) -> tuple[Tensor, Tensor]:
    bits = exact.view(torch.int32)
    rounded = torch.where(exact.isnan(), bits, (bits + 0x8000) & ~0xFFFF)
    return rounded.view(torch.float32), bits - rounded


def _split_byte_remainder(exact: Tensor) -> tuple[Tensor, Tensor]:
    upper = ((exact.view(torch.int32) + 0x80) & ~0xFF).view(torch.float32)
    rounded, remainder = _split_remainder(torch.where(exact.isnan(), exact, upper))
    return rounded, remainder >> 8


REMAINDER = WeightFormat(
    "remainder", torch.bfloat16, torch.int16, False, _join_remainder, _split_remainder
)
BYTE_REMAINDER = WeightFormat(
    "remainder8", torch.bfloat16, torch.int8, False, _join_byte_remainder, _split_byte_remainder
)
MASTER = WeightFormat("master", torch.float16, torch.float32, True, _join_master, lambda w: (w, w))

# The formats that `master_weights` stands for, by `master_bits`.
MASTERS = {32: (REMAINDER, MASTER), 24: (BYTE_REMAINDER, MASTER)}
_BY_KEY = {each.key: each for formats in MASTERS.values() for each in formats}
KEYS = tuple(_BY_KEY)


def formats_of(scheme: Scheme) -> list[WeightFormat]:
    return [_BY_KEY[key] for key in scheme.weight_keys]


def format_for(real_dtype: torch.dtype, scheme: Scheme) -> WeightFormat | None:
    return next((each for each in formats_of(scheme) if each.param_dtype == real_dtype), None)
