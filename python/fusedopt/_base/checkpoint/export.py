"""Replaces what others could not load as it is. The live groups and entries are untouched."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine import Entry, Group, Settings, State, rules
from ..groups import strays_in
from ..options import dtype_name, make_plain
from ..state import AVERAGE, LAST_FLOAT32_COUNT, master_value
from ..state.formats import codes
from ..state.formats.weights import BYTE_REMAINDER
from .forms import saved_form
from .groups import FORMAT_KEY

_KEYS_OF_FORMAT_2 = {*codes.KEYS, BYTE_REMAINDER.key}
_KEYS_OF_FORMAT_3 = {*codes.CODES, AVERAGE} - {*rules.ADAM.code_keys}


def export(
    checkpoint: dict[str, Any],
    groups: Sequence[Group],
    settings_of: Callable[[Group], Settings],
    for_any_sharding: bool,
) -> None:
    state = checkpoint["state"]
    for group, saved in zip(groups, checkpoint["param_groups"]):
        entries = []
        for param, key in zip(group["params"], saved["params"]):
            if isinstance(state.get(key), dict):
                entry = state[key]
                if for_any_sharding and _averages(group) and AVERAGE not in entry:
                    # Only the keys that are here get loaded, and Adagrad has state before a step.
                    first = master_value(param, entry, settings_of(group).scheme)
                    entry = {**entry, AVERAGE: first}
                state[key] = saved_form(param, entry, for_any_sharding)
                entries.append(state[key])
        _export_options(saved)
        saved[FORMAT_KEY] = _format_of(group, entries)
    _export_counts(checkpoint, for_any_sharding)


@contextlib.contextmanager
def without_strays(
    groups: Sequence[Group], state: State, warn: Callable[[str], None]
) -> Iterator[None]:
    """torch cannot save the state of a parameter that has been taken out of the groups."""
    strays = strays_in(state, groups)
    if any(state[param] for param in strays):
        warn("the checkpoint leaves out the state of parameters that are no longer in any group")
    set_aside = {param: state.pop(param) for param in strays}
    try:
        yield
    finally:
        state.update(set_aside)


def _export_options(group: Group) -> None:
    make_plain(group)
    if group.get("state_dtype") is not None:
        group["state_dtype"] = dtype_name(group["state_dtype"])
    if "master_weights" in group:
        group["master_weights"] = bool(group["master_weights"])


def _averages(group: Group) -> bool:
    return group.get("ema_decay") is not None


def _format_of(group: Group, entries: list[Entry]) -> int:
    """The oldest whose readers can go on from it."""
    rounds_fp16 = group.get("stochastic_rounding") and not group.get("master_weights")
    if rounds_fp16 and any(param.dtype == torch.float16 for param in group["params"]):
        return 3
    if any(codes.HEADERS in entry and codes.LENGTH not in entry for entry in entries):
        return 3
    is_coded = dtype_name(group.get("state_dtype")) == "int8"
    keys = rules.marked_by(group).code_keys if is_coded else ()
    if _averages(group) or any(not _KEYS_OF_FORMAT_3.isdisjoint(each) for each in (keys, *entries)):
        return 3
    is_new = group.get("state_dtype") or group.get("master_bits") == 24
    return 2 if is_new or any(not _KEYS_OF_FORMAT_2.isdisjoint(e) for e in entries) else 1


def _export_counts(checkpoint: dict[str, Any], are_wide: bool) -> None:
    """As torch.optim has them: float32, and on the CPU unless it is fused or capturable.

    They are float64 where float32 would lose some, or may have to take any count that was saved.
    """
    state = checkpoint["state"]
    batches: dict[tuple[torch.device, bool], list[int]] = defaultdict(list)
    for group in checkpoint["param_groups"]:
        stays = bool(group.get("fused") or group.get("capturable"))
        for key in group["params"]:
            count = state.get(key, {}).get("step")
            if type(count) is Tensor and count.numel() == 1 and (count.is_cuda or are_wide):
                batches[count.device, stays].append(key)
    for (_, stays), keys in batches.items():
        counts = torch.stack([state[key]["step"].reshape(()).double() for key in keys])
        counts = counts if stays else counts.cpu()
        if not are_wide and counts.max() < LAST_FLOAT32_COUNT:
            counts = counts.float()
        for key, count in zip(keys, counts):
            state[key] = type(state[key])(state[key], step=count.clone())
