"""Finds the dense tensor inside a DTensor, a float8 training weight or another such wrapper."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import Tensor

from .dtensor import is_dtensor, local

# Inner tensors that a wrapper derives from its value, here torchao's. Any other may be part of it.
_DERIVED = ("_precomputed_scale",)


@cache
def is_wrapper_class(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") or kind.__name__ == "DTensor"


def is_wrapper(value: Any) -> bool:
    return is_dtensor(value) or inner(value) is not value


def inner(value: Any) -> Tensor:
    """What stands for `value` on this rank: itself, unless it wraps one tensor just like it."""
    tensor = local(value)
    if type(tensor) is Tensor or not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    names = [name for name in tensor.__tensor_flatten__()[0] if name not in _DERIVED]
    if len(names) != 1:
        return tensor
    held = getattr(tensor, names[0])
    alike = (held.shape, held.dtype, held.device) == (tensor.shape, tensor.dtype, tensor.device)
    return inner(held) if alike else tensor
