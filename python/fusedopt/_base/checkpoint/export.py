"""Replaces what others could not load as it is. The live groups and entries are untouched."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..._distributed import is_distributed
from ..._engine import Group
from ..formats.weights import REMAINDER
from ..options import dtype_name, make_plain
from .groups import FORMAT_KEY


def export(checkpoint: dict[str, Any]) -> None:
    for group in checkpoint["param_groups"]:
        _export_options(group)
    _move_counts(checkpoint)
    if is_distributed():
        _widen_remainders(checkpoint)


def _export_options(group: Group) -> None:
    make_plain(group)
    if group.get("state_dtype") is not None:
        group["state_dtype"] = dtype_name(group["state_dtype"])
    group[FORMAT_KEY] = 2 if group.get("state_dtype") else 1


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


def _widen_remainders(checkpoint: dict[str, Any]) -> None:
    """Neither NCCL nor gloo carries int16, and wrappers gather and broadcast the state."""
    state = checkpoint["state"]
    for key, entry in state.items():
        if isinstance(entry, dict) and isinstance(entry.get(REMAINDER.key), Tensor):
            state[key] = {**entry, REMAINDER.key: entry[REMAINDER.key].float()}
