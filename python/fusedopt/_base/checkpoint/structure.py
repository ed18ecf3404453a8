"""Refuses a checkpoint that is no optimizer's, or that would lose its state in silence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..state.formats import codes
from ..state.formats.codings import CODINGS

MOMENTS = {*codes.CODES, *(key for coding in CODINGS for key in coding.floats)}


def check_structure(checkpoint: dict[str, Any]) -> None:
    if not {"state", "param_groups"} <= checkpoint.keys():
        keys = ", ".join(map(str, list(checkpoint)[:5])) or "nothing"
        raise ValueError(f"an optimizer's checkpoint has state and param_groups; this has {keys}")
    state, groups = checkpoint["state"], checkpoint["param_groups"]
    if not isinstance(state, Mapping):
        raise ValueError(f"the checkpoint's state is a {type(state).__name__}, not a dict")
    if not isinstance(groups, Sequence) or not all(map(_is_group, groups)):
        raise ValueError(
            "the checkpoint's param_groups must be a list of groups, each with its params"
        )
    listed: set[Any] = set()
    for key in (key for group in groups for key in group["params"]):
        if key in listed:
            raise ValueError(f"the checkpoint's groups list the parameter {key!r} twice")
        if not isinstance(entry := state.get(key, {}), Mapping):
            kind = type(entry).__name__
            raise ValueError(f"the checkpoint's state[{key!r}] is a {kind}, not a dict")
        listed.add(key)
    _check_claimed(state, listed)


def _is_group(group: Any) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get("params"), Sequence)


def _check_claimed(state: Mapping[Any, Any], listed: set[Any]) -> None:
    """State that no group lists is kept as nobody's, and its parameter would start afresh."""
    spelt = {str(key): key for key in listed}
    for key in (key for key in state if key not in listed):
        if isinstance(key, (int, str)) and str(key) in spelt:
            raise ValueError(
                f"the checkpoint's state has the key {key!r}, but its groups list "
                f"{spelt[str(key)]!r}; has it been through JSON, which turns keys into strings?"
            )
        is_an_entry = isinstance(state[key], Mapping) and not MOMENTS.isdisjoint(state[key])
        if is_an_entry and listed.isdisjoint(state):
            raise ValueError(
                f"none of the checkpoint's state belongs to its groups; none of them lists the "
                f"key {key!r}, for one"
            )
