"""Apex keeps some options as attributes. Here they are views of the groups, which pickles keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch.optim.optimizer import Optimizer


def option(key: str, shown_as: Callable[[Any], object] = bool) -> Any:
    """Setting it changes every group."""

    def read(optimizer: Optimizer) -> object:
        return shown_as(optimizer.param_groups[0].get(key, optimizer.defaults.get(key)))

    def write(optimizer: Optimizer, value: object) -> None:
        if value not in (True, False):
            raise TypeError(f"{key} must be True or False, not {value!r}")
        for options in (optimizer.defaults, *optimizer.param_groups):
            options[key] = bool(value)

    return property(read, write)


class Unserved:
    """One of Apex's handles on its kernels. A script or a subclass may still set its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: object, owner: type) -> NoReturn:
        raise AttributeError(
            f"{owner.__name__} has no {self._name}, which belongs to Apex's amp_C kernels. Call "
            "step() for the update, give it grad_scaler= to unscale and to skip an overflow, and "
            "read grad_norm after a step with max_grad_norm."
        )
