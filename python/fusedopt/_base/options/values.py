"""Checks the options that are no numbers, and makes any option a plain value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ..._engine import Group

_STATE_DTYPES = ("float32", "bfloat16", "float16", "float64", "int8")
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)


def plain(value: Any) -> Any:
    """Builtins in place of NumPy's values and a config tool's containers.

    Those can drag a whole config into a checkpoint, and stop it loading with `weights_only`.
    """
    if type(value) in _PLAIN or isinstance(value, (Tensor, type)):
        return value
    if isinstance(value, torch.device):
        return str(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    for kind in (float, int, str):
        if isinstance(value, kind):
            return value.__getnewargs__()[0]  # str() would give an enum's name, not its value.
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(value[key]) for key in value}
    if isinstance(value, Sequence):
        return tuple(map(plain, value)) if isinstance(value, tuple) else list(map(plain, value))
    return value


def make_plain(group: Group, keys: Iterable[str] | None = None) -> None:
    """Without `keys`, also the user's own."""
    keys = group.keys() - {"params"} if keys is None else group.keys() & keys
    group.update({key: plain(group[key]) for key in keys})


def dtype_name(dtype: object) -> str | None:
    """For a `state_dtype`, given as torch's or NumPy's dtype, or by name."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    name = str(getattr(torch, _SHORT_NAMES.get(name, name), name)).removeprefix("torch.")
    if name not in _STATE_DTYPES:
        raise ValueError(f"state_dtype must be one of {', '.join(_STATE_DTYPES)}, not {dtype!r}")
    return name


def state_dtype(name: str, value: object) -> str | None:
    return dtype_name(value)


def switch(name: str, value: Any) -> bool | None:
    # The string "False", as a config file may give it, would switch the option on.
    if value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return None if value is None else bool(value)


def hint(name: str, value: object) -> object:
    return value


def not_differentiable(name: str, value: object) -> bool:
    if value:
        raise ValueError(f"{name}=True is not possible: autograd cannot see inside a fused kernel")
    return False


def host_or_none(name: str, value: object) -> str | None:
    if value is not None and str(value).strip().lower() != "cpu":
        raise ValueError(f'{name} must be "cpu", or None for the parameter\'s, not {value!r}')
    return None if value is None else "cpu"


def seed(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or not 0 <= int(value) < 2**64:
        raise ValueError(f"{name} must be an int from 0 to 2**64 - 1, not {value!r}")
    return int(value)


def master_bits(name: str, value: Any) -> int | None:
    if value not in (None, 24, 32):
        raise ValueError(f"{name} must be 24 or 32, not {value!r}")
    return None if value is None else int(value)
