"""Reads an optimizer's moments and the size of its state, however it stores them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.state.formats import codes

Entry = dict[str, Any]
Reader = Callable[[Entry], Sequence[Tensor]]

_ADAM_KEYS = ("exp_avg", "exp_avg_sq")
_BITSANDBYTES_BLOCK = 256


def read_moments(entry: Entry) -> Sequence[Tensor]:
    """After them comes the average of the weights, if there is one."""
    if codes.HEADERS in entry:
        entry = codes.floats_of(entry)
    return [entry[key] for key in (*_ADAM_KEYS, "sum", "momentum_buffer", "ema") if key in entry]


def read_bitsandbytes(entry: Entry) -> Sequence[Tensor]:
    def decode(number: int) -> Tensor:
        stored: Tensor = entry[f"state{number}"].view(-1)
        if stored.dtype != torch.uint8:
            return stored
        scales = entry[f"absmax{number}"].repeat_interleave(_BITSANDBYTES_BLOCK)
        values: Tensor = entry[f"qmap{number}"][stored.long()] * scales[: stored.numel()]
        return values

    return [decode(number) for number in (1, 2) if f"state{number}" in entry]


def read_flashoptim(entry: Entry) -> Sequence[Tensor]:
    return [entry[key].materialize().float() for key in _ADAM_KEYS]


def read_torchao(entry: Entry) -> Sequence[Tensor]:
    """Its small tensors have plain moments, which `dequantize` turns to float32 as well."""
    return [entry[key].dequantize().float() for key in _ADAM_KEYS]


def state_bytes(optimizer: object, device_type: str) -> int:
    entries = getattr(optimizer, "state", {}).values()
    fields = (field for entry in entries for value in entry.values() for field in _fields(value))
    tensors = {
        t.data_ptr(): t for t in fields if type(t) is Tensor and t.device.type == device_type
    }
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def _fields(value: object) -> list[object]:
    """FlashOptim and torchao keep codes and scales as the attributes of one object."""
    return [value, *getattr(value, "__dict__", {}).values()]
