"""The backend that serves every device seen so far, checked against this package's records."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from .._loader import BackendError, load_backend
from . import rules
from .native import CPU
from .settings import SHARED_NUMBERS, Scheme, Settings

_gpus_in_use: tuple[int, ...] = ()


def current_backend() -> ModuleType:
    return _checked_backend(_gpus_in_use)


def admit(devices: Iterable[int]) -> bool:
    """Has the current backend serve these too. Returns whether that makes it another one."""
    global _gpus_in_use
    new = {*devices}.difference(_gpus_in_use, (CPU,))
    if not new:
        return False
    gpus = tuple(sorted({*new, *_gpus_in_use}))
    changes = _checked_backend(gpus) is not current_backend()
    _gpus_in_use = gpus
    return changes


def types_among(lists: list[list[Any]]) -> set[type]:
    types: set[type] = current_backend().types_among(lists)
    return types


def values_in(groups: Iterable[Mapping[str, Any]], names: tuple[str, ...]) -> list[tuple[Any, ...]]:
    values: list[tuple[Any, ...]] = current_backend().values_in(groups, names)
    return values


def interface() -> dict[str, object]:
    """As describe_interface() in csrc/binding/module.cpp has to give it."""
    described: dict[str, object] = {
        "Settings": ", ".join(Settings._fields[:-1]),
        "Scheme": ", ".join(Scheme._fields[:-3]),
        "shared numbers": ", ".join(SHARED_NUMBERS),
    }
    for rule in rules.ALL:
        least, most = len(rule.keys), len(rule.moments)
        described[rule.name] = ", ".join(rule.numbers), least, most, rule.layerwise
    return described


@functools.cache
def _checked_backend(gpus: tuple[int, ...]) -> ModuleType:
    backend = load_backend(gpus)
    theirs = getattr(backend, "interface", {})
    for name, ours in interface().items():
        if theirs.get(name) != ours:
            raise BackendError(
                f"{backend.__name__} was built from other sources than this fusedopt: for {name} "
                f"it has {theirs.get(name)!r}, not {ours!r}.\n"
                "Fix: reinstall fusedopt and its pair's wheel from one build."
            )
    return backend
