"""What a group tells the kernels: its rule, that rule's numbers, and how its state is stored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, Union

from torch import Tensor

Scalar = Union[float, Tensor]

SHARED_NUMBERS = ("count", "max_grad_norm", "maximize", "ema_decay")
GLOBAL_NORM, LAYER_NORMS, CONVEYOR, AVERAGE = 1, 2, 4, 8


class Moment(NamedTuple):
    """An array that a rule keeps for each parameter, with an element for each of its own."""

    key: str
    is_of_squares: bool = False  # So it is never below zero.
    switch: str | None = None  # The option without which the rule does not keep it.
    first: str | None = None  # The option that gives its first value, if that is not zero.
    # An option that the first update of this array leaves out. The kernels know it by its count.
    not_at_first: str | None = None


class Scheme(NamedTuple):
    """The keys of a parameter's state, and how stores to it round."""

    moment_keys: tuple[str, ...]
    block_keys: tuple[str, ...] = ()  # For 8-bit moments: those of their headers and length.
    # Second arrays of the weights, from csrc/core/layout.h. A parameter has the one for its dtype.
    weight_keys: tuple[str, ...] = ()
    count_key: str | None = "step"  # None takes the count from the numbers.
    average_key: str | None = None  # Of the weights' moving average, if there is one.
    float_keys: tuple[str, ...] = ()  # What 8-bit moments stand for. An entry must not have both.
    moment_dtype: str | None = None  # None accepts any float, and "int8" means 8-bit codes.
    widens: bool = False  # Refuses moments that are narrower than they would start.
    stochastic_rounding: bool = False
    seed: int = 0
    on_host: bool = False  # The arrays of a GPU's parameters are in host memory.
    # The backends read no further.
    optional_keys: tuple[str, ...] = ()  # Moments that may be switched on in the middle of a run.
    first_moment: float = 0.0  # What the moments start as.
    restarts_count: bool = False  # A moment that is made in the middle of a run sets it to 0.

    @property
    def elementwise_keys(self) -> tuple[str, ...]:
        """Those of the arrays that are shaped like the parameter."""
        return (
            self.moment_keys + self.weight_keys + ((self.average_key,) if self.average_key else ())
        )

    @property
    def of_weights(self) -> Scheme:
        """Without the moments."""
        return self._replace(moment_keys=(), block_keys=(), float_keys=(), moment_dtype=None)

    @property
    def keys(self) -> tuple[str, ...]:
        return (
            self.elementwise_keys + self.block_keys + ((self.count_key,) if self.count_key else ())
        )


class Settings(NamedTuple):
    """All of a group but its rate, which changes too often to be kept here."""

    rule: Rule
    numbers: tuple[Scalar, ...]
    scheme: Scheme
    # The backends read no further.
    needs: int  # Of those four, as bits. Even an infinite limit needs the global norm.

    @property
    def ema_decay(self) -> Scalar:
        return self.numbers[SHARED_NUMBERS.index("ema_decay")]


class Rule(NamedTuple):
    """The Python side of a file in csrc/kernel/rules, which has the formulas."""

    name: str
    # The backends read no further.
    moments: tuple[Moment, ...]  # From none up.
    numbers: Mapping[str, float]  # With their defaults. A switch is 0 or 1.
    marks: tuple[str, ...]  # The options by which its groups are known, in any library.
    code_keys: tuple[str, ...] = ()  # Of its moments in 8 bits, if it has that format.
    layerwise: bool = False
    # For a rule of which other libraries keep no count: ours, once their state has been loaded.
    count_if_unknown: int | None = None
    takes_sparse: bool = False
    # An update checks its tensors and counts, and leaves their elements to later stages.
    has_stages: bool = False

    @property
    def keys(self) -> tuple[str, ...]:
        """Of the moments that it always has."""
        return tuple(moment.key for moment in self.moments if not moment.switch)

    def settings(
        self,
        scheme: Scheme,
        *,
        count: Scalar = 1.0,  # It is added to each tensor's own count, if that keeps one.
        max_grad_norm: float | None = None,
        maximize: bool = False,
        ema_decay: Scalar = 0.0,
        **own: Scalar,
    ) -> Settings:
        numbers = {**self.numbers, **own}
        if len(numbers) > len(self.numbers):
            raise TypeError(f"{self.name} has no {', '.join(own.keys() - self.numbers.keys())}")
        needs = (max_grad_norm is not None) * GLOBAL_NORM | self.layerwise * LAYER_NORMS
        needs |= scheme.on_host * CONVEYOR | bool(scheme.average_key) * AVERAGE
        shared = count, math.inf if max_grad_norm is None else max_grad_norm, maximize, ema_decay
        return Settings(self, (*shared, *numbers.values()), scheme, needs)
