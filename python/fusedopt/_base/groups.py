"""Which parameters an optimizer's groups hold. Adding a group does not slow with their number."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer

from .._engine import Group, State
from .options import OPTIONS


def complete(group: Group, defaults: Group, earlier: Sequence[Group]) -> None:
    """Has torch check a group and fill in the defaults, but not compare it with every other."""
    listed = {
        name: value
        for name, value in defaults.items()
        if name not in OPTIONS or not any(value is each for each in OPTIONS[name].unlisted)
    }
    first = [{**each, "params": []} for each in earlier[:1]]  # It shows whether there are names.
    stand_in: Any = SimpleNamespace(defaults=listed, param_groups=first)
    Optimizer.add_param_group(stand_in, group)
    if len(set(map(id, group["params"]))) != len(group["params"]):
        raise ValueError("a parameter appears twice in one group; list each only once")


def check_disjoint(groups: Sequence[Group]) -> None:
    ids = [id(param) for group in groups for param in group["params"]]
    if len(set(ids)) != len(ids):
        raise ValueError("some parameters appear in more than one parameter group")


def strays_in(state: State, groups: Sequence[Group]) -> list[Tensor]:
    """The parameters that have an entry in the state, but are in no group."""
    listed = {id(param) for group in groups for param in group["params"]}
    return [key for key in state if isinstance(key, Tensor) and id(key) not in listed]
