"""Steps all the groups of one of DeepSpeed's optimizers in one update, and counts as it would."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import setitem
from typing import Any

import torch
from torch import Tensor

from .._compat import is_cpu
from .._engine import Columns, Entry, Group, Outcome, Scalar, Settings, State, Update
from ._kernels import rate_of, run, with_copies

SettingsAt = Callable[[Group, float], Settings]  # For a group, at a count.

_ONE_DTYPE = ({torch.float32}, {torch.bfloat16}, {torch.float16})


def step_groups(optimizer: Any, settings_at: SettingsAt) -> bool:
    """For FusedAdam and FusedLion, which count by the group."""
    rates, settings, lists, counters = [], [], [], []
    for group in optimizer.param_groups:
        if group["params"] and "step" not in group:
            return False
        if not (params := _with_gradients(group)):
            continue
        # DeepSpeed keeps a group's count with its last parameter, and advances it once per dtype.
        counter = optimizer.state.get(params[-1])
        if not counter or {param.dtype for param in params} not in _ONE_DTYPE:
            return False
        rates.append(rate_of(group["lr"]))
        settings.append(settings_at(group, counter["step"] + 1))
        lists.append(params)
        counters.append(counter)
    update = Update(rates, settings, lists, optimizer.state)
    return run(update, then=[_advancing(counters)]) is not None


def step_on_host(optimizer: Any, settings_at: SettingsAt, grad_scale: float = 1.0) -> bool:
    batch = CountedBatch(optimizer.state, settings_at)
    for group in optimizer.param_groups:
        columns = columns_of(group)
        if not all(map(is_cpu, columns["param"])) or not batch.add(group, columns):
            return False
    return batch.run(grad_scale) is not None


class CountedBatch:
    """For the classes that keep a count with every parameter."""

    def __init__(self, state: State, settings_at: SettingsAt) -> None:
        self._state, self._settings_at = state, settings_at
        self._rates: list[Scalar] = []
        self._settings: list[Settings] = []
        self._columns: list[Columns] = []
        self._entries: list[Entry] = []

    def add(self, group: Group, columns: dict[str, list[Any]]) -> bool:
        """Returns False if a parameter has no state yet, or is listed twice."""
        entries: list[Any] = list(map(self._state.get, columns["param"]))
        if not all(entries) or len(set(map(id, entries))) < len(entries):
            return False
        places_by_count = defaultdict(list)
        for place, entry in enumerate(entries):
            places_by_count[float(entry["step"])].append(place)
        for count, places in places_by_count.items():
            settings = self._settings_at(group, count + 1)
            share = dict(columns)
            if len(places) < len(entries):
                share = {role: [column[i] for i in places] for role, column in columns.items()}
            for key in settings.scheme.moment_keys:
                share[key] = [entries[i][key] for i in places]
            indices = [len(self._entries) + i for i in places]
            self._columns.append(Columns(len(self._rates), indices, share))
            self._rates.append(rate_of(group["lr"]))
            self._settings.append(with_copies(share, settings))
        self._entries += entries
        return True

    def run(self, grad_scale: Scalar) -> Outcome | None:
        update = Update(self._rates, self._settings, columns=self._columns)
        return run(update, grad_scale, then=[_advancing(self._entries)])


def columns_of(group: Group) -> dict[str, list[Any]]:
    params = _with_gradients(group)
    return {"param": params, "grad": [param.grad for param in params]}


def _with_gradients(group: Group) -> list[Tensor]:
    return [param for param in group["params"] if param.grad is not None]


def _advancing(entries: list[Entry]) -> partial[Any]:
    """A call that advances their counts and runs no Python."""
    counts = [entry["step"] + 1 for entry in entries]
    return partial(list, map(setitem, entries, repeat("step"), counts))
