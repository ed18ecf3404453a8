"""Turns groups into the engine's settings, which schedulers may change between any two steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Sized
from typing import Any

from ..._engine import Group, Scalar, Settings, values_in
from .numbers import Warn, scheduled
from .table import OPTIONS

_SHARED_OPTIONS = [name for name, o in OPTIONS.items() if o.is_shared and o.affects_kernels]
_SPARE_ENTRIES = 8


class SettingsCache:
    """Remembers the settings for each combination of values, so a group costs a few lookups."""

    def __init__(self, own_options: Sequence[str]) -> None:
        self._names = ("weight_decay", *_SHARED_OPTIONS, *own_options)
        self._known: dict[tuple[Any, ...], Settings] = {}

    def read(
        self, groups: Sequence[Group], derive: Callable[[Group], Settings], warn: Warn
    ) -> tuple[list[Scalar], list[Settings]]:
        infinity = math.inf
        rates = [
            rate
            if type(rate := group["lr"]) is float and 0.0 <= rate < infinity
            else scheduled("lr", rate, warn)
            for group in groups
        ]
        keys = values_in(groups, self._names)
        try:
            return rates, list(map(self._known.__getitem__, keys))
        except (KeyError, TypeError):
            pass
        if len(self._known) > len(groups) + _SPARE_ENTRIES:
            self._known.clear()
        return rates, [self._learn(key, group, derive) for key, group in zip(keys, groups)]

    def _learn(
        self, key: tuple[Any, ...], group: Group, derive: Callable[[Group], Settings]
    ) -> Settings:
        try:
            return self._known[key]
        except KeyError:
            can_be_kept = not _can_change(key)
        except TypeError:  # It cannot be a key, and derive() says whether it can be used.
            can_be_kept = False
        settings = derive(group)
        if can_be_kept:
            self._known[key] = settings
        return settings


def _can_change(value: object) -> bool:
    """In place, as a tensor or a container can."""
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    return isinstance(value, Sized) and not isinstance(value, str)
