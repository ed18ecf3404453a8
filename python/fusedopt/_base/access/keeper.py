"""Finds the optimizer behind a wrapper, and its parameters."""

from __future__ import annotations

from typing import Any, Protocol

from torch import Tensor
from torch.optim.optimizer import Optimizer

from ..._engine import describe
from ..state import Member, members_of
from ..step import Owner, Updater


class Keeper(Owner, Protocol):
    """What access to its state needs of an optimizer."""

    _updater: Updater


def keeper_behind(optimizer: Any) -> Keeper:
    """Lightning's wrappers pass for the class that they wrap, so this goes on to the innermost."""
    while isinstance(wrapped := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = wrapped
    if not isinstance(getattr(optimizer, "_updater", None), Updater):
        kind = type(optimizer)
        raise TypeError(
            "the optimizer must be one of fusedopt's, or Accelerate's or Lightning's wrapper "
            f"around one, and this is a {kind.__module__}.{kind.__qualname__}"
        )
    keeper: Keeper = optimizer
    return keeper


def all_members(keeper: Keeper) -> list[Member]:
    return members_of(keeper.param_groups, list(map(keeper._settings, keeper.param_groups)))


def member_for(keeper: Keeper, param: Tensor) -> Member:
    """Users call this for each parameter in turn, so it checks the options of one group alone."""
    first = 0
    for index, group in enumerate(keeper.param_groups):
        for number, each in enumerate(group["params"], first):
            if each is param:
                return Member(number, param, keeper._settings(group).scheme, index)
        first += len(group["params"])
    raise ValueError(
        f"the parameter ({describe(param)}) is in none of the optimizer's groups. When you replace "
        "one, call get_state before the old one leaves its group, and set_state after the new one "
        "has joined it"
    )
