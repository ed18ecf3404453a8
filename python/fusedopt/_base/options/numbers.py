"""Refuses numbers out of range, and turns all but tensors on a GPU into floats.

A value on a GPU is taken on trust between steps, since looking at it would wait for the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Optional

from torch import Tensor

from ..._engine import Scalar

# Takes a warning about a schedule that has overshot. Where there is none, that is an error.
Warn = Optional[Callable[[str], None]]

_ROUNDING_OF_A_SCHEDULE = 1e-9


def betas(name: str, value: Any) -> tuple[Any, Any]:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise ValueError(f"betas must be a pair of numbers, not {value!r}")
    first, second = value
    return _beta("betas[0]", first), _beta("betas[1]", second)


def not_negative(name: str, value: Any) -> float:
    return _below(math.inf, name, value)


def decay(name: str, value: Any) -> Any:
    if value is None or _stays_on_gpu(value):
        return value
    if isinstance(value, bool):  # True would be a decay of 1, with which nothing moves.
        raise TypeError(f"{name} must be a number such as 0.999, or None, not {value}")
    if not 0.0 <= (number := _number(name, value)) <= 1.0:
        raise ValueError(f"{name} must be from 0 to 1, not {number}")
    return number


def norm_limit(name: str, value: Any) -> float | None:
    limit = 0.0 if value is None else _number(name, value)
    if not limit >= 0.0:
        raise ValueError(f"{name} must be above 0, or 0 or None for no clipping, not {limit}")
    return limit or None


def scheduled(name: str, value: Any, warn: Warn = None) -> Scalar:
    """A schedule can round to just below zero, as LinearLR does, or run on past its end."""
    if _stays_on_gpu(value):
        result: Tensor = value
        return result
    number = _number(name, value)
    if -_ROUNDING_OF_A_SCHEDULE < number < 0.0:
        return 0.0
    if warn and -math.inf < number < 0.0:
        warn(f"{name} is below zero, and is used as it is; has its schedule run past its end?")
        return number
    return _below(math.inf, name, number)


def on_host(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [on_host(item) for item in value]
    return value.cpu() if isinstance(value, Tensor) else value


def _stays_on_gpu(value: Any) -> bool:
    return (
        type(value) is not float and isinstance(value, Tensor) and value.is_cuda and _is_one(value)
    )


def _beta(name: str, value: Any) -> Any:
    return value if _stays_on_gpu(value) else _below(1.0, name, value)


def _below(limit: float, name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0.0 <= number < limit:
        upper = "finite" if limit == math.inf else f"below {limit:g}"
        raise ValueError(f"{name} must be at least 0 and {upper}, not {number}")
    return number


def _number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and not _is_one(value):
        raise ValueError(
            f"a tensor {name} must hold one real number, "
            f"not {value.dtype} of shape {tuple(value.shape)}"
        )
    if isinstance(value, Tensor) or getattr(value, "size", None) == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} {value!r}")
    return float(value)


def _is_one(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and not tensor.is_complex()
