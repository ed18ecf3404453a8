"""Decides which of a checkpoint's options replace the optimizer's."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ..._engine import Group
from ..numbers import Warn, check_numbers
from ..options import check_options, dtype_name, plain
from .structure import check_structure

FORMAT_KEY = "fusedopt_format"
NEWEST_FORMAT = 2

# How this process runs the step, which is no business of the process that saved the checkpoint.
_EXECUTION_FLAGS = (
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "amp_scaling",
    "step_in_backward",
    "state_device",
)
_SAFEGUARDS = ("max_grad_norm", "master_weights", "stochastic_rounding")


def merged_groups(
    groups: Sequence[Group], checkpoint: dict[str, Any], fixed: Sequence[str]
) -> list[Group]:
    """The checkpoint's options over the optimizer's own, with the optimizer's parameters."""
    check_structure(checkpoint)
    saved_groups = checkpoint["param_groups"]
    ours, theirs = ([len(g["params"]) for g in each] for each in (groups, saved_groups))
    if ours != theirs:
        raise ValueError(
            f"the checkpoint's groups have {theirs} parameters, but the optimizer's have {ours}"
        )
    merged = [_merged(group, saved, fixed) for group, saved in zip(groups, saved_groups)]
    for group, new in zip(groups, merged):
        _warn_if_switched_off(group, new)
    return merged


def check_groups(groups: Sequence[Group], warn: Warn) -> None:
    for number, group in enumerate(groups):
        try:
            check_options(group)
            check_numbers(group, warn)
        except (TypeError, ValueError) as error:
            raise ValueError(f"in group {number} of the checkpoint, {error}") from None


def _merged(group: Group, saved: Group, fixed: Sequence[str]) -> Group:
    if saved.get(FORMAT_KEY, 0) not in range(NEWEST_FORMAT + 1):
        raise ValueError(
            f"the checkpoint has format {saved[FORMAT_KEY]!r}, and this fusedopt reads up to "
            f"{NEWEST_FORMAT}; upgrade fusedopt"
        )
    kept = ("params", FORMAT_KEY, *_EXECUTION_FLAGS, *fixed)
    options = {key: deepcopy(plain(value)) for key, value in saved.items() if key not in kept}
    for key in options.keys() & group.keys() & {"lr", "betas"}:
        options[key] = _placed_like(group[key], options[key])
    if group.get("state_dtype") is not None:
        options.pop("state_dtype", None)  # It was asked for, so the state is converted.
    elif name := dtype_name(options.get("state_dtype")):
        options["state_dtype"] = getattr(torch, name)
    if "master_bits" in group:
        options.pop("master_bits", None)
    return {**group, **options}


def _warn_if_switched_off(old: Group, new: Group) -> None:
    if lost := [key for key in _SAFEGUARDS if old.get(key) and not new[key]]:
        warnings.warn(
            f"the checkpoint switches off {' and '.join(lost)}, which this optimizer was made "
            "with. To have that back, set it in optimizer.param_groups after loading.",
            stacklevel=4,
        )


def _placed_like(live: Any, saved: Any) -> Any:
    """An option that the user made a tensor stays one, on its device, as a graph needs it to."""
    if isinstance(live, (tuple, list)) and isinstance(saved, (tuple, list)):
        return tuple(map(_placed_like, live, saved)) if len(live) == len(saved) else saved
    if isinstance(live, Tensor) and isinstance(saved, (int, float, Tensor)):
        dtype = saved.dtype if isinstance(saved, Tensor) else live.dtype
        return torch.as_tensor(saved, dtype=dtype, device=live.device)
    return saved
