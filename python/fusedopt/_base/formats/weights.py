"""Master weights. Each `join` mirrors the one in csrc/kernel/weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._engine import Storage


class WeightFormat(NamedTuple):
    key: str
    param_dtype: torch.dtype
    dtype: torch.dtype
    starts_as_param: bool  # Or else as zero.
    join: Callable[[Tensor, Tensor], Tensor]  # From the parameter in float32, and this array.


def _join_remainder(rounded: Tensor, remainder: Tensor) -> Tensor:
    exact = (rounded.view(torch.int32) + remainder.int()).view(torch.float32)
    return torch.where(exact.isnan() | rounded.isinf(), rounded, exact)


def _join_byte_remainder(rounded: Tensor, remainder: Tensor) -> Tensor:
    return _join_remainder(rounded, remainder.int() * 256)


def _join_master(rounded: Tensor, exact: Tensor) -> Tensor:
    return torch.where(exact.half() == rounded, exact, rounded)


REMAINDER = WeightFormat("remainder", torch.bfloat16, torch.int16, False, _join_remainder)
BYTE_REMAINDER = WeightFormat("remainder8", torch.bfloat16, torch.int8, False, _join_byte_remainder)
MASTER = WeightFormat("master", torch.float16, torch.float32, True, _join_master)

# The formats that `master_weights` stands for, by `master_bits`.
MASTERS = {32: (REMAINDER, MASTER), 24: (BYTE_REMAINDER, MASTER)}


def format_for(real_dtype: torch.dtype, storage: Storage) -> WeightFormat | None:
    wanted = (
        each for formats in MASTERS.values() for each in formats if each.key in storage.weight_keys
    )
    return next((each for each in wanted if each.param_dtype == real_dtype), None)
