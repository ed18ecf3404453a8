"""Has the state follow the parameters' names, where the optimizer and the checkpoint have them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..._engine import Group

# What DDP, torch.compile, FSDP1 and activation checkpointing put into a name.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|_orig_mod\.|_(fsdp|checkpoint)_wrapped_module\.")


def in_order_of(groups: Sequence[Group], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint, with groups that list its parameters as these do."""
    saved_groups = checkpoint["param_groups"]
    ours, theirs = _names_in(groups), _names_in(saved_groups)
    keys = [key for saved in saved_groups for key in saved["params"]]
    # Keys that are names come from torch.distributed.checkpoint, which has matched them itself.
    if ours is None or theirs is None or ours == theirs or any(isinstance(k, str) for k in keys):
        return checkpoint
    our_names, their_names = ([name for names in each for name in names] for each in (ours, theirs))
    key_of = dict(zip(their_names, keys))
    if len(key_of) < len(keys) or sorted(our_names) != sorted(their_names):
        _check_only_renamed(our_names, their_names)
        return checkpoint
    group_of = {name: saved for saved, names in zip(saved_groups, theirs) for name in names}
    same_members = {frozenset(names): group_of[names[0]] for names in theirs if names}
    reordered = []
    for number, names in enumerate(ours):
        saved = same_members.get(frozenset(names))
        if saved is None and len(ours) != len(theirs):
            return checkpoint  # Which is then refused for its groups' sizes.
        reordered.append({**(saved or saved_groups[number]), "params": [key_of[n] for n in names]})
    return {**checkpoint, "param_groups": reordered}


def _names_in(groups: Sequence[Group]) -> list[list[str]] | None:
    if any(len(group.get("param_names") or ()) != len(group["params"]) for group in groups):
        return None
    return [[_WRAPPERS.sub("", str(n)) for n in group.get("param_names") or ()] for group in groups]


def _check_only_renamed(ours: list[str], theirs: list[str]) -> None:
    """Other names in the same positions are taken for the same parameters, as torch takes them."""
    for our_name, their_name in zip(ours, theirs):
        if our_name != their_name and (our_name in theirs or their_name in ours):
            raise ValueError(
                f"the checkpoint has the parameter {their_name!r} where the optimizer has "
                f"{our_name!r}, and their param_names cannot be matched one to one. List the "
                "parameters in the saved order, or correct the checkpoint's param_names"
            )
