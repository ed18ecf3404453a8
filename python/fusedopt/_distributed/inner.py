"""Finds the dense tensor inside a DTensor, a float8 training weight or another such wrapper."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import Tensor

from .dtensor import is_dtensor, local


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
    # torchao's also lists a scale that it derives from the weight, and waits for the GPU to do so.
    is_float8_weight = hasattr(tensor, "_precomputed_scale")
    names = ["_tensor"] if is_float8_weight else tensor.__tensor_flatten__()[0]
    if len(names) != 1:
        return tensor
    held = getattr(tensor, names[0])
    return inner(held) if isinstance(held, Tensor) and _form(held) == _form(tensor) else tensor


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
