"""Makes an optimizer's state from a checkpoint's, whichever optimizer saved it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor

from ..._distributed import inner
from ..._engine import Entry, Group, Rule, State, Storage, name_of, rules
from ..conform import conformed, count_from
from ..formats import codes
from ..host_room import check_host_room
from ..slots import StateError
from . import bitsandbytes
from .groups import FORMAT_KEY
from .structure import MOMENTS


def restored_state(
    rule: Rule,
    groups: Sequence[Group],
    checkpoint: dict[str, Any],
    storage_of: Callable[[Group], Storage],
    missing_count: int | None,
) -> State:
    """A copy, on the parameters' devices. Groups that keep the count themselves are given it."""
    unclaimed = dict(checkpoint["state"])
    check_host_room(
        (param, storage)
        for group, saved, storage in zip(
            groups, checkpoint["param_groups"], map(storage_of, groups)
        )
        for param, key in zip(group["params"], saved["params"])
        if key in unclaimed
    )
    state: dict[Any, Entry] = defaultdict(dict)
    index = 0
    for group, saved in zip(groups, checkpoint["param_groups"]):
        storage = storage_of(group)
        originals = [unclaimed.pop(key, {}) for key in saved["params"]]
        entries = _with_own_counts(saved, originals, missing_count)
        if not storage.count_key:
            counts = [entry.pop("step") for entry in entries if "step" in entry]
            group["step"] = max(map(_whole_count, counts or [saved.get("step", 0)]))
        elif any(entry and "step" not in entry for entry in originals):
            group.pop("step", None)  # It has moved into the entries.
        for param, entry in zip(group["params"], entries):
            try:
                if bitsandbytes.is_theirs(entry):
                    entry = bitsandbytes.translated(entry, rule, group)
                if entry:
                    state[param] = _restored(rule, param, entry, storage, FORMAT_KEY not in saved)
            except StateError as error:
                raise ValueError(
                    f"the checkpoint does not fit {name_of(groups, index)}: {error}"
                ) from None
            index += 1
    state.update(unclaimed)  # As in torch, state that belongs to no parameter is kept.
    return state


def _restored(rule: Rule, param: Tensor, entry: Entry, storage: Storage, foreign: bool) -> Entry:
    own = {*rule.moments, *(codes.KEYS if rule.moments == rules.ADAM.moments else ())}
    if not foreign and entry.keys().isdisjoint({"step", *MOMENTS}):
        result = dict(entry)  # A user's own keys, for a parameter that has had no update yet.
    elif own.isdisjoint(entry):
        raise StateError(f"its state has {', '.join(map(str, entry))} but no {rule.moments[0]}")
    elif others := [key for key in _further_moments(rule) if key in entry]:
        raise StateError(f"its state has {others[0]}, which belongs to another update rule")
    else:
        result = conformed(param, entry, storage, copy=True, foreign=foreign)
    for key, value in result.items():
        if value is entry.get(key):
            result[key] = _following(param, value)
    return result


def _further_moments(rule: Rule) -> set[str]:
    """What tells its state from that of a rule with the same moments and more, as Adam to Lion."""
    own = set(rule.moments)
    return {key for other in rules.ALL if own < set(other.moments) for key in other.moments} - own


def _following(param: Tensor, value: Any) -> Any:
    """A copy of a user's own state, on the parameter's device."""
    if isinstance(value, Tensor):
        return value.detach().to(inner(param).device, copy=True)
    if type(value) is dict:
        return {key: _following(param, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_following(param, item) for item in value)
    return deepcopy(value)


def _whole_count(count: Any) -> int:
    try:
        return int(count_from(count))
    except StateError as error:
        raise ValueError(f"the checkpoint has a damaged group: {error}") from None


def _with_own_counts(saved_group: Group, entries: list[Entry], missing: int | None) -> list[Entry]:
    """Copies of the entries, each with the count that the saving optimizer used for it.

    Apex keeps one count in the group. DeepSpeed's FusedAdam keeps an int with each parameter, but
    advances only the last one's.
    """
    ints = [entry["step"] for entry in entries if isinstance(entry.get("step"), int)]
    shared = saved_group.get("step")
    copies = [dict(entry) for entry in entries]
    for entry in copies:
        count = entry.get("step", 0)
        has_moments = not MOMENTS.isdisjoint(entry) or bitsandbytes.is_theirs(entry)
        if has_moments and isinstance(count, int) and count == 0:
            count = (shared is not None and _whole_count(shared)) or max(ints, default=missing)
            if count is not None:
                entry["step"] = count
    return copies
