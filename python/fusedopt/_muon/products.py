"""Batched matrix products as calls to torch. A large symmetric one is formed in bands of rows,
each from the diagonal on, and then reflected."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .._engine import reflecting

_BANDED_FROM, _BANDS = 2048, 4

Call = partial[Any]


class Operand:
    """A batch, with the views of it that bands take. Those are made once, as they take longer than
    a small product does."""

    def __init__(self, whole: Tensor, side: int) -> None:
        """`side` is that of the symmetric products."""
        self.whole = whole
        self._band = side if side < _BANDED_FROM else -(-side // (128 * _BANDS)) * 128
        self._tops = range(0, side, self._band) if self._band < side else None

    @cached_property
    def rows(self) -> list[Tensor]:
        return list(self.whole.split(self._band, 1)) if self._tops else [self.whole]

    @cached_property
    def columns(self) -> list[Tensor]:
        return [self.whole[:, :, top:] for top in self._tops] if self._tops else [self.whole]

    @cached_property
    def bands(self) -> list[Tensor]:
        if not self._tops:
            return [self.whole]
        return [rows[:, :, top:] for rows, top in zip(self.rows, self._tops)]

    @cached_property
    def diagonal(self) -> Tensor:
        return self.whole.diagonal(0, 1, 2)

    def banded_product(
        self, a: Operand, b: Operand, scale: float = 1.0, kept: float = 0.0
    ) -> list[Call]:
        """Makes the bands `scale * a b`, plus `kept` times what they were."""
        return [product(*each, scale, kept) for each in zip(self.bands, a.rows, b.columns)]

    def reflection(self, copy: Operand | None = None) -> list[Call]:
        """Fills in the rest from the bands, and gives those to `copy` too."""
        return reflecting(self.whole, self._band, copy.whole if copy else None)

    def symmetric_product(
        self, a: Operand, b: Operand, scale: float = 1.0, kept: float = 0.0
    ) -> list[Call]:
        return self.banded_product(a, b, scale, kept) + self.reflection()


def product(out: Tensor, a: Tensor, b: Tensor, scale: float, kept: float = 0.0) -> Call:
    return partial(torch.baddbmm, out, a, b, beta=kept, alpha=scale, out=out)
