"""Replaces what others could not load as it is. The live groups and entries are untouched."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..._distributed import (
    inner,
    is_distributed,
    is_dtensor,
    is_saving_for_any_sharding,
    placed_like,
)
from ..._engine import Entry, Group
from ..formats import codes
from ..formats.weights import BYTE_REMAINDER, REMAINDER
from ..options import dtype_name, make_plain
from .groups import FORMAT_KEY

_NEW_SLOTS = {*codes.KEYS, BYTE_REMAINDER.key}


def export(checkpoint: dict[str, Any]) -> None:
    for group in checkpoint["param_groups"]:
        _export_options(group, [checkpoint["state"].get(key, {}) for key in group["params"]])
    _move_counts(checkpoint)
    state = checkpoint["state"]
    state.update({key: _portable(each) for key, each in state.items() if isinstance(each, dict)})


def _export_options(group: Group, entries: list[Entry]) -> None:
    make_plain(group)
    if group.get("state_dtype") is not None:
        group["state_dtype"] = dtype_name(group["state_dtype"])
    is_new = group.get("state_dtype") or group.get("master_bits") == 24
    group[FORMAT_KEY] = 2 if is_new or any(not _NEW_SLOTS.isdisjoint(e) for e in entries) else 1


def _move_counts(checkpoint: dict[str, Any]) -> None:
    """Moves counts to the CPU, where torch.optim wants them unless it is fused or capturable."""
    state = checkpoint["state"]
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for group in checkpoint["param_groups"]:
        if not (group.get("fused") or group.get("capturable")):
            for key in group["params"]:
                count = state.get(key, {}).get("step")
                if isinstance(count, Tensor) and count.is_cuda:
                    by_device[count.device].append(key)
    for keys in by_device.values():
        counts = torch.stack([state[key]["step"].reshape(()) for key in keys]).cpu()
        for key, count in zip(keys, counts):
            state[key] = {**state[key], "step": count.clone()}


def _portable(entry: Entry) -> Entry:
    """An entry that can be gathered, broadcast, reordered and resharded element by element."""
    # Neither NCCL nor gloo carries int16.
    widens = is_distributed() and isinstance(entry.get(REMAINDER.key), Tensor)
    coded = entry.get(codes.CODES[0])
    spreads = isinstance(coded, Tensor) and (
        is_dtensor(coded) or not coded.is_contiguous() or is_saving_for_any_sharding()
    )
    if not (widens or spreads):
        return entry
    entry = dict(entry)
    if coded is not None:  # Whoever trains with 8-bit moments has no room on the GPU for copies.
        for key, value in entry.items():
            if isinstance(value, Tensor) and key != "step":
                entry[key] = placed_like(value, inner(value).cpu())
    if widens:
        entry[REMAINDER.key] = placed_like(
            entry[REMAINDER.key], inner(entry[REMAINDER.key]).float()
        )
    if spreads:
        entry[codes.HEADERS] = placed_like(entry[codes.CODES[0]], codes.spread_headers(entry))
        entry[codes.LENGTH] = entry[codes.CODES[0]].numel()
    return entry
