"""Turns groups into the engine's settings, which schedulers may change between any two steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._engine import Group, Scalar, Settings
from .numbers import Warn, scheduled

# What every optimizer's settings depend on, beside its own options and the betas.
_SHARED_OPTIONS = (
    "master_bits",
    "master_weights",
    "max_grad_norm",
    "maximize",
    "seed",
    "state_device",
    "state_dtype",
    "stochastic_rounding",
    "weight_decay",
)
_SPARE_ENTRIES = 8


class SettingsReader:
    """Remembers the settings for each combination of values, so a group costs a few lookups."""

    def __init__(self, own_options: Sequence[str]) -> None:
        self._names = (*_SHARED_OPTIONS, *own_options)
        self._known: dict[tuple[Any, ...], Settings] = {}

    def read(
        self, groups: Sequence[Group], derive: Callable[[Group], Settings], warn: Warn
    ) -> tuple[list[Scalar], list[Settings]]:
        names, known, infinity = self._names, self._known, math.inf
        rates, settings = [], []
        for group in groups:
            rate = group["lr"]
            is_usual = type(rate) is float and 0.0 <= rate < infinity
            rates.append(rate if is_usual else scheduled("lr", rate, warn))
            key = None
            try:
                key = (*map(group.get, names), *group.get("betas", ()))
                settings.append(known[key])
                continue
            except KeyError:
                pass
            except TypeError:  # It cannot be a key, and derive() says whether it can be used.
                key = None
            settings.append(derive(group))
            if len(known) > len(groups) + _SPARE_ENTRIES:
                known.clear()
            if key and not any(isinstance(value, Tensor) for value in key):  # They change in place.
                known[key] = settings[-1]
        return rates, settings
