"""What a group tells the kernels: its rule's numbers, and how its state is stored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, Union

from torch import Tensor

Scalar = Union[float, Tensor]

SHARED_NUMBERS = ("count", "max_grad_norm", "maximize")


class Storage(NamedTuple):
    """The keys of a parameter's state, and how stores to it round."""

    moment_keys: tuple[str, ...]
    block_keys: tuple[str, ...] = ()  # For 8-bit moments: those of their headers and length.
    # Second arrays of the weights, from csrc/core/layout.h. A parameter has the one for its dtype.
    weight_keys: tuple[str, ...] = ()
    count_key: str | None = "step"  # None takes the count from the numbers.
    moment_dtype: str | None = None  # None accepts any float, and "int8" means 8-bit codes.
    stochastic_rounding: bool = False
    seed: int = 0
    on_host: bool = False  # The arrays of a GPU's parameters are in host memory.
    # The backends read no further.
    first_moment: float = 0.0  # What the moments start as.

    @property
    def elementwise_keys(self) -> tuple[str, ...]:
        """Those of the arrays that are shaped like the parameter."""
        return self.moment_keys + self.weight_keys

    @property
    def keys(self) -> tuple[str, ...]:
        return (
            self.elementwise_keys + self.block_keys + ((self.count_key,) if self.count_key else ())
        )


class Settings(NamedTuple):
    """All of a group but its rate, which changes too often to be kept here."""

    numbers: tuple[Scalar, ...]
    storage: Storage
    # The backends read no further.
    clips: bool  # Asks for the gradient norm, which even an infinite limit may do.


class Rule(NamedTuple):
    """The Python side of a file in csrc/kernel/rules, which has the formulas."""

    name: str
    moments: tuple[str, ...]
    numbers: Mapping[str, float]  # With their defaults. A switch is 0 or 1.
    optional_moments: tuple[str, ...] = ()
    layerwise: bool = False

    def settings(
        self,
        storage: Storage,
        *,
        count: Scalar = 1.0,  # This update included, where tensors keep no count of their own.
        max_grad_norm: float | None = None,
        maximize: bool = False,
        **own: Scalar,
    ) -> Settings:
        numbers = {**self.numbers, **own}
        if len(numbers) > len(self.numbers):
            raise TypeError(f"{self.name} has no {', '.join(own.keys() - self.numbers.keys())}")
        clips = max_grad_norm is not None
        shared = count, math.inf if max_grad_norm is None else max_grad_norm, maximize
        return Settings((*shared, *numbers.values()), storage, clips)
