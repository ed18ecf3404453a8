"""Finds how many updates each parameter has had, wherever the saving optimizer kept that."""

from __future__ import annotations

from typing import Any

from ..._engine import Entry, Group, Settings
from ..state import StateError, count_from
from . import bitsandbytes
from .structure import MOMENTS


def with_own_counts(
    group: Group, saved: Group, originals: list[Entry], settings: Settings
) -> list[Entry]:
    """Copies of a saved group's entries. If the new group keeps the count itself, it is given it.

    Apex keeps one count in the group. DeepSpeed's FusedAdam keeps an int with each parameter, but
    advances only the last one's.
    """
    ints = [entry["step"] for entry in originals if isinstance(entry.get("step"), int)]
    shared, unknown = saved.get("step"), settings.rule.count_if_unknown
    entries = [dict(entry) for entry in originals]
    for entry in entries:
        count = entry.get("step", 0)
        has_moments = not MOMENTS.isdisjoint(entry) or bitsandbytes.is_theirs(entry)
        if has_moments and isinstance(count, int) and count == 0:
            count = (shared is not None and _whole_count(shared)) or max(ints, default=unknown)
            if count is not None:
                entry["step"] = count
    if not settings.scheme.count_key:
        counts = [entry.pop("step") for entry in entries if "step" in entry]
        group["step"] = max(map(_whole_count, counts or [saved.get("step", 0)]))
    elif any(entry and "step" not in entry for entry in originals):
        group.pop("step", None)  # It has moved into the entries.
    return entries


def _whole_count(count: Any) -> int:
    try:
        return int(count_from(count))
    except StateError as error:
        raise ValueError(f"the checkpoint has a damaged group: {error}") from None
