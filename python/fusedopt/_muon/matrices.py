"""How a parameter is cut into matrices, and what is to be done with each."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from .._engine import Group

Triple = tuple[float, float, float]

# Amsel et al., "The Polar Express", 2025. They take a matrix whose norm is 1 / 1.02.
_POLAR_EXPRESS = (
    (8.156555 / 1.02, -22.483293 / 1.02**3, 15.878770 / 1.02**5),
    (4.042930, -2.808917, 0.500018),
    (3.891668, -2.772484, 0.506065),
    (3.285754, -2.368129, 0.464490),
    (2.346541, -1.709783, 0.423236),
)
_USUAL_STEPS = 5


class Kind(NamedTuple):
    """Matrices of one kind go through the same products, as a batch."""

    rows: int
    columns: int
    polynomials: tuple[Triple, ...]
    eps: float
    gain: float  # The factor by which the shape adjusts the learning rate.

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def side(self) -> int:
        return min(self.rows, self.columns)


def is_muon(group: Group) -> bool:
    switch = group.get("use_muon")
    return switch is None or bool(switch)


class Cutter:
    """For one group, whose options have been checked."""

    def __init__(self, options: Group) -> None:
        self._options, self._polynomials = options, _polynomials_of(options)
        self._known: dict[tuple[int, ...], Kind] = {}

    def cut(self, param: Tensor) -> Kind:
        """In row-major order, its elements are a run of these. Raises ValueError with advice."""
        if param.is_complex():
            raise ValueError("it is complex. Put it in a group with use_muon=False")
        shape = param.shape
        return self._known.get(shape) or self._known.setdefault(shape, self._kind_of(shape))

    def is_stack(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 3 and not self._options.get("flatten")

    def _kind_of(self, shape: tuple[int, ...]) -> Kind:
        if len(shape) < 2:
            raise ValueError(
                "it is no matrix. Put it in a group with use_muon=False, which is AdamW, or let "
                "fusedopt.muon_groups(model) sort the parameters"
            )
        rows, *rest = shape[1:] if self.is_stack(shape) else shape
        parts = self._options.get("row_parts", 1)
        if rows % parts:
            raise ValueError(
                f"its {rows} rows cannot be cut into row_parts={parts} equal parts. Give it a "
                "group without that option"
            )
        rows, columns = rows // parts, math.prod(rest)
        gain = _gain(self._options["adjust_lr_fn"], rows, max(columns, 1))
        return Kind(rows, columns, self._polynomials, self._options["eps"], gain)


def _polynomials_of(options: Group) -> tuple[Triple, ...]:
    given: Any = options["ns_coefficients"]
    steps: int = options["ns_steps"]
    if isinstance(given[0], float):
        return (given,) * steps
    each = _POLAR_EXPRESS if isinstance(given, str) else given
    if steps not in (len(each), _USUAL_STEPS):
        raise ValueError(
            f"ns_coefficients has {len(each)} steps, but ns_steps is {steps}; leave that out"
        )
    return each


def _gain(rule: str | None, rows: int, columns: int) -> float:
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(rows / columns if rule == "spectral_unclamped" else max(1, rows / columns))
