"""Decides which of a checkpoint's options replace the optimizer's, and names what changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from copy import deepcopy
from typing import Any, Protocol

import torch
from torch import Tensor

from ... import _callers
from ..._engine import Group, Rule, rules
from ..options import (
    OPTIONS,
    TENSOR_OPTIONS,
    Carried,
    check_together,
    check_values,
    dtype_name,
    plain,
)
from . import bitsandbytes

FORMAT_KEY = "fusedopt_format"
NEWEST_FORMAT = 3
_OF_STORAGE = {name for name, option in OPTIONS.items() if option.carried is Carried.UNLESS_GIVEN}
# Options of SGD and Muon. In the groups of another rule, a user's own code has put them there.
_COMMON_WORDS = {*rules.SGD.marks, *rules.MUON.marks, "use_muon", "flatten", "row_parts"}


class Loader(Protocol):
    """What the merge needs of the optimizer."""

    defaults: Group
    param_groups: list[Group]

    @property
    def _own_options(self) -> Container[str]: ...
    @property
    def _fixed_options(self) -> Container[str]: ...
    def _rule_of(self, group: Group) -> Rule: ...


def merged_groups(
    optimizer: Loader, checkpoint: dict[str, Any], adopted: list[Group], warn: Callable[[str], None]
) -> tuple[list[Group], list[Group]]:
    """The checkpoint's options over the optimizer's own, with the optimizer's parameters.

    Also returns the options of storage that it gave each group. Those are `adopted` next time.
    """
    groups, saved_groups = optimizer.param_groups, checkpoint["param_groups"]
    ours, theirs = ([len(g["params"]) for g in each] for each in (groups, saved_groups))
    if ours != theirs:
        raise ValueError(
            f"the checkpoint's groups have {theirs} parameters, but the optimizer's have {ours}"
        )
    merged, now_adopted = [], []
    for number, (group, saved) in enumerate(zip(groups, saved_groups)):
        _check_format(saved)
        group = _as_given(group, adopted[number] if number < len(adopted) else {})
        rule = optimizer._rule_of(group)
        if any(bitsandbytes.is_theirs(checkpoint["state"].get(k, {})) for k in saved["params"]):
            saved, saved_rule = bitsandbytes.translated_group(saved, rule), rule
        else:
            saved_rule = rules.marked_by(saved)
        names = {saved_rule.name, rule.name}
        if "Muon" in names and len(names) > 1:  # SGD's buffer has its key, but is another sum.
            raise ValueError(
                f"group {number} of the checkpoint belongs to another update rule: it is "
                f"{saved_rule.name}'s, and the optimizer's is {rule.name}'s"
            )
        is_relative = saved_rule is not rule and saved_rule.keys == rule.keys
        try:
            new = {**group, **(taken := _taken(optimizer, group, saved, is_relative))}
            check_together(check_values(new, warn))
        except (TypeError, ValueError) as error:
            raise ValueError(f"in group {number} of the checkpoint, {error}") from None
        if is_relative:
            warn(f"the checkpoint is {saved_rule.name}'s, and goes on by the rule of {rule.name}")
        for difference in _differences(group, saved, new):
            warn(difference)
        merged.append(new)
        now_adopted.append({key: taken[key] for key in taken.keys() & _OF_STORAGE})
    return merged, now_adopted


def _as_given(group: Group, adopted: Group) -> Group:
    """Without what only an earlier checkpoint asked for."""
    unset = [key for key, value in adopted.items() if group.get(key) == value]
    kept = {key: value for key, value in group.items() if key not in unset}
    return {**kept, **{key: None for key in unset if not OPTIONS[key].unlisted}}


def _check_format(saved: Group) -> None:
    if saved.get(FORMAT_KEY, 0) not in range(NEWEST_FORMAT + 1):
        raise ValueError(
            f"the checkpoint has format {saved[FORMAT_KEY]!r}, and this fusedopt reads up to "
            f"{NEWEST_FORMAT}; upgrade fusedopt"
        )


def _taken(optimizer: Loader, group: Group, saved: Group, is_of_another_rule: bool) -> Group:
    def is_taken(key: str) -> bool:
        option = OPTIONS.get(key)
        if key in optimizer._fixed_options or key in ("params", FORMAT_KEY):
            return False
        if key == "param_names":
            return key not in group
        if option is None or (key in _COMMON_WORDS and key not in optimizer._own_options):
            return key not in optimizer._own_options  # Apex's count is settled with the state.
        if option.carried is Carried.UNLESS_GIVEN:
            # A saved False says only that nobody had asked for it.
            return bool(saved[key]) and group.get(key, optimizer.defaults.get(key)) is None
        if key == "max_grad_norm" and is_of_another_rule:
            return False  # LAMB clips unasked, and the others do not.
        is_read = option.is_shared or key in optimizer._own_options
        return is_read and option.carried is Carried.ALWAYS

    taken = {key: deepcopy(plain(saved[key])) for key in filter(is_taken, saved)}
    for key in taken.keys() & group.keys() & TENSOR_OPTIONS:
        taken[key] = _in_form_of(group[key], taken[key])
    if "state_dtype" in taken:
        taken["state_dtype"] = getattr(torch, str(dtype_name(taken["state_dtype"])))
    return taken


def _differences(old: Group, saved: Group, new: Group) -> Iterator[str]:
    """How the run will differ from the one that was saved, or the one that was asked for."""
    clipped, clips = (each.get("max_grad_norm") not in (None, 0, math.inf) for each in (old, new))
    if clips and not clipped and _callers.is_distributed_checkpoint():  # Which hides its rule.
        yield f"the checkpoint switches on clipping, with max_grad_norm={new['max_grad_norm']}"
    if old.get("max_grad_norm") and (not new["max_grad_norm"] or (clipped and not clips)):
        yield (
            "the checkpoint switches off max_grad_norm, which this optimizer was made with. To "
            "have that back, set it in optimizer.param_groups after loading."
        )
    for key in saved.keys() & OPTIONS.keys():
        option = OPTIONS[key]
        goes_on_as = new.get(key, option.default)
        if not option.is_shared and option.default is not None and saved[key] != goes_on_as:
            yield f"the checkpoint has {key}={saved[key]}, which this optimizer lacks"
    # Apex and DeepSpeed decouple the decay by default, and their checkpoints do not record it.
    was_decoupled = saved.get(
        "decoupled_weight_decay", "bias_correction" in saved.keys() - old or None
    )
    is_decoupled = new.get("decoupled_weight_decay", "always_adapt" in new or None)
    is_known = was_decoupled is not None and is_decoupled is not None
    if is_known and new["weight_decay"] and bool(was_decoupled) != bool(is_decoupled):
        kinds = ["added to the gradient, as in Adam", "decoupled, as in AdamW"]
        yield (
            f"the checkpoint's weight decay is taken to be {kinds[bool(was_decoupled)]}, but this "
            f"optimizer's is {kinds[bool(is_decoupled)]}"
        )


def _in_form_of(live: Any, saved: Any) -> Any:
    """An option that the user made a tensor stays one, on its device, as a graph needs it to."""
    if isinstance(live, (tuple, list)) and isinstance(saved, (tuple, list)):
        return tuple(map(_in_form_of, live, saved)) if len(live) == len(saved) else saved
    if isinstance(live, Tensor) and isinstance(saved, (int, float, Tensor)):
        dtype = saved.dtype if isinstance(saved, Tensor) else live.dtype
        return torch.as_tensor(saved, dtype=dtype, device=live.device)
    return saved
