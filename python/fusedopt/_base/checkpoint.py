"""Converts between an optimizer's state and checkpoints. docs/checkpoints.md has the format."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._engine.hyper import Storage
from .._engine.native import Entry, Group, State
from .errors import name_of
from .state import StateError, conformed

FORMAT_KEY = "fusedopt_format"
FORMAT_VERSION = 1

# How this process runs the step, which is no business of the process that saved the checkpoint.
EXECUTION_FLAGS = ("foreach", "fused", "capturable", "differentiable", "amp_scaling")
_SAFEGUARDS = ("max_grad_norm", "master_weights", "stochastic_rounding")


def export(_: object, checkpoint: dict[str, Any]) -> None:
    """Replaces the entries that others could not load as they are. The live ones are untouched."""
    _move_counts(checkpoint)
    if dist.is_available() and dist.is_initialized():
        _widen_remainders(checkpoint)


def _move_counts(checkpoint: dict[str, Any]) -> None:
    """Moves counts to the CPU, where torch.optim wants them unless it is fused or capturable."""
    state = checkpoint["state"]
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for group in checkpoint["param_groups"]:
        if not (group.get("fused") or group.get("capturable")):
            for key in group["params"]:
                step = state.get(key, {}).get("step")
                if isinstance(step, Tensor) and step.is_cuda:
                    by_device[step.device].append(key)
    for keys in by_device.values():
        counts = torch.stack([state[key]["step"].reshape(()) for key in keys]).cpu()
        for key, count in zip(keys, counts, strict=True):
            state[key] = {**state[key], "step": count.clone()}


def _widen_remainders(checkpoint: dict[str, Any]) -> None:
    """Neither NCCL nor gloo carries int16, and wrappers gather and broadcast the state."""
    state = checkpoint["state"]
    for key, entry in state.items():
        if isinstance(entry, dict) and isinstance(entry.get("remainder"), Tensor):
            state[key] = {**entry, "remainder": entry["remainder"].float()}


def merged_groups(
    groups: Sequence[Group], saved_groups: Sequence[Group], fixed: Sequence[str]
) -> list[Group]:
    """The checkpoint's options over the optimizer's own, with the optimizer's parameters."""
    ours, theirs = ([len(g["params"]) for g in each] for each in (groups, saved_groups))
    if ours != theirs:
        raise ValueError(
            f"the checkpoint's groups have {theirs} parameters, but the optimizer's have {ours}"
        )
    merged = []
    for group, saved in zip(groups, saved_groups, strict=True):
        if saved.get(FORMAT_KEY, 0) > FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format {saved[FORMAT_KEY]}, and this fusedopt reads up to "
                f"{FORMAT_VERSION}; upgrade fusedopt"
            )
        kept = ("params", FORMAT_KEY, *EXECUTION_FLAGS, *fixed)
        options = {key: deepcopy(value) for key, value in saved.items() if key not in kept}
        for key in ("lr", "betas"):
            if key in options:
                options[key] = _placed_like(group[key], options[key])
        _warn_if_switched_off(group, options)
        merged.append({**group, **options})
    return merged


def _warn_if_switched_off(group: Group, options: Group) -> None:
    lost = [key for key in _SAFEGUARDS if group.get(key) and not options.get(key, True)]
    if lost:
        warnings.warn(
            f"the checkpoint switches off {' and '.join(lost)}, which this optimizer was made "
            "with. To have that back, set it in optimizer.param_groups after loading.",
            stacklevel=4,
        )


def _placed_like(live: Any, saved: Any) -> Any:
    """An option that the user made a tensor stays one, on its device, as a graph needs it to."""
    if isinstance(live, tuple | list) and isinstance(saved, tuple | list):
        return tuple(map(_placed_like, live, saved)) if len(live) == len(saved) else saved
    if isinstance(live, Tensor):
        dtype = saved.dtype if isinstance(saved, Tensor) else live.dtype
        return torch.as_tensor(saved, dtype=dtype, device=live.device)
    return saved


def restored_state(
    groups: Sequence[Group], checkpoint: dict[str, Any], storage_of: Callable[[Group], Storage]
) -> State:
    """A copy of the checkpoint's state, on the parameters' devices and in no narrower a dtype."""
    unclaimed = dict(checkpoint["state"])
    state: dict[Any, Entry] = defaultdict(dict)
    index = 0
    for group, saved in zip(groups, checkpoint["param_groups"], strict=True):
        storage = storage_of(group)
        originals = [unclaimed.pop(key, {}) for key in saved["params"]]
        entries = _with_own_counts(saved, originals)
        if not storage.own_step:
            counts = [entry.pop("step") for entry in entries if "step" in entry]
            group["step"] = max(map(int, counts or [saved.get("step", 0)]))
        elif any(entry and "step" not in entry for entry in originals):
            group.pop("step", None)  # It has moved into the entries.
        for param, entry in zip(group["params"], entries, strict=True):
            try:
                if entry and "exp_avg" not in entry:
                    raise StateError(f"its state has {', '.join(map(str, entry))} but no exp_avg")
                if entry:
                    state[param] = conformed(param, entry, storage, copy=True)
            except StateError as error:
                raise ValueError(
                    f"the checkpoint does not fit {name_of(groups, index)}: {error}"
                ) from None
            index += 1
    state.update(unclaimed)  # As in torch, state that belongs to no parameter is kept.
    return state


def _with_own_counts(saved_group: Group, entries: list[Entry]) -> list[Entry]:
    """Copies of the entries, each with the count that the saving optimizer used for it.

    Apex keeps one count in the group. DeepSpeed's FusedAdam keeps an int with each parameter, but
    advances only the last one's.
    """
    ints = [entry["step"] for entry in entries if isinstance(entry.get("step"), int)]
    shared = saved_group.get("step") or max(ints, default=None)
    copies = [dict(entry) for entry in entries]
    for entry in copies:
        step = entry.get("step", 0)
        if "exp_avg" in entry and shared is not None and isinstance(step, int) and step == 0:
            entry["step"] = shared
    return copies
