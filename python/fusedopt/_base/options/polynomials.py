"""Checks the options that describe Muon's iteration."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

POLAR_EXPRESS = "polar_express"
_RATE_RULES = (None, "original", "match_rms_adamw", "spectral_unclamped")
_MOST_STEPS = 99  # As in torch.


def coefficients(name: str, value: Any) -> str | tuple[Any, ...]:
    """The name of a set, one triple, or a triple for each step."""
    if isinstance(value, str) and value.strip().lower() == POLAR_EXPRESS:
        return POLAR_EXPRESS
    if _is_triple(value):
        return tuple(map(float, value))
    if (
        isinstance(value, Sequence)
        and 0 < len(value) <= _MOST_STEPS
        and all(map(_is_triple, value))
    ):
        return tuple(tuple(map(float, each)) for each in value)
    raise ValueError(
        f'{name} must be three finite numbers, a list of such triples or "{POLAR_EXPRESS}", '
        f"not {value!r}"
    )


def steps(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or not 0 <= int(value) <= _MOST_STEPS:
        raise ValueError(f"{name} must be an int from 0 to {_MOST_STEPS}, not {value!r}")
    return int(value)


def parts(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be an int of at least 1, not {value!r}")
    return int(value)


def rate_rule(name: str, value: Any) -> Any:
    if value not in _RATE_RULES:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, _RATE_RULES))}, not {value!r}"
        )
    return value


def _is_triple(value: Any) -> bool:
    is_three = isinstance(value, Sequence) and len(value) == 3
    return is_three and all(isinstance(each, Real) and math.isfinite(each) for each in value)
