"""The Newton-Schulz iteration on a batch of matrices, as a list of calls to torch.

With X wide and of norm 1, and R = X X', a step is X <- M X, where M = a + b R + c R R. Every R and
M is a symmetric polynomial of the first R. So a run of steps can stay with those small squares, as
R <- M R M, and multiply X once, by the product Q of its M. This is the Gram form of Dao's lab.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import normalizing
from .matrices import Kind, Triple
from .products import Call, Operand, product
from .scratch import Scratch, room_for

# Q magnifies the rounding errors of R, and grows by a in each step. Beyond this, R is formed anew.
_MOST_GROWTH, _LONGEST_RUN = 45.0, 3
_THIN = 128  # With so few rows those errors do not average out, and a run is one step shorter.
# X and R are kept this much larger than they are, or a large matrix would be subnormal in fp16.
_LIFT = 64.0
_LEAST_NORM = 1e-15  # Below it, squares have underflowed.
_DEAR_TO_COPY = 512  # A square with this many rows costs more than a few launches do.
_SQUARES = 4


def dtype_on(device: torch.device) -> torch.dtype:
    """bf16 is too coarse for the Gram form, and fp16 is slow before Volta."""
    is_fast = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if is_fast else torch.float32


def bytes_for(kind: Kind, count: int, element_size: int) -> int:
    """What an Iteration takes of its scratch."""
    directions = room_for(count * kind.size, 4) + room_for(count * kind.size, element_size)
    norms = room_for(count * kind.side, 4) + room_for(count, 4)
    return directions + norms + _SQUARES * room_for(count * kind.side**2, element_size)


class Course(NamedTuple):
    """Kinds that have the same one share the products of their squares."""

    side: int
    runs: tuple[tuple[Triple, ...], ...]


def course_of(kind: Kind, device: torch.device, dtype: torch.dtype) -> Course:
    # Staying with the squares saves work only on an oblong. And on the CPU, a setting of torch's
    # can have float32 multiplied as bf16.
    stays = 2 * kind.size > 3 * kind.side**2 and (device.type == "cuda" or dtype != torch.float32)
    longest = _LONGEST_RUN - (kind.side <= _THIN) if stays else 1
    return Course(kind.side, tuple(_runs(kind.polynomials, longest)))


class Iteration:
    """Fill `directions` and make the `calls`, and `results` has the updates without the rate.

    Both have a batch for each kind in `counts`.
    """

    def __init__(
        self, course: Course, counts: Mapping[Kind, int], dtype: torch.dtype, scratch: Scratch
    ) -> None:
        side, runs = course
        shape = sum(counts.values()), side, side
        self._squares = [Operand(scratch.take(dtype, *shape), side) for _ in range(_SQUARES)]
        batches = [_Batch(kind, count, dtype, scratch) for kind, count in counts.items()]
        grams = [Operand(r, side) for r in self._squares[0].whole.split([*counts.values()])]
        self.directions = [batch.directions for batch in batches]
        self.calls = [call for batch in batches for call in batch.normalization(scratch)]
        for number, run in enumerate(runs, start=1):
            for batch, r in zip(batches, grams):
                self.calls += r.banded_product(*batch.gram_factors, 1 / _LIFT)
            for batch, q in zip(batches, self._factor(run).split([*counts.values()])):
                scale = batch.kind.gain / _LIFT if number == len(runs) else 1.0
                self.calls.append(batch.multiplication(q, scale))
        if not runs:
            self.calls += [partial(each.x.mul_, each.kind.gain / _LIFT) for each in batches]
        self.results = [batch.x for batch in batches]

    def _factor(self, run: Sequence[Triple]) -> Tensor:
        """Q for these steps, from the bands of R."""
        r, q, m, spare = self._squares
        for number, triple in enumerate(run):
            target, goes_on = m if number else q, number + 1 < len(run)
            self.calls += _polynomial(target, r, triple, spare if goes_on else None)
            if goes_on:
                self.calls += spare.symmetric_product(target, r)
                self.calls += r.banded_product(spare, target)
            if number:
                self.calls += spare.symmetric_product(m, q)
                q, spare = spare, q
        return q.whole


def _polynomial(m: Operand, r: Operand, triple: Triple, spare: Operand | None) -> list[Call]:
    """M, from the bands of R. With a `spare` to work in, R is left whole."""
    a, b, c = triple
    # The second form below is about as accurate, as long as |s| < 2 and |c| s² < 4.
    is_as_fine = r.whole.dtype == torch.float16 and abs(b) < 4 * abs(c) and b * b < 16 * abs(c)
    if r.whole.size(1) < _DEAR_TO_COPY or not is_as_fine:
        return [
            *r.reflection(copy=m),
            *m.symmetric_product(r, r, c / _LIFT**2, kept=b / _LIFT),
            partial(m.diagonal.add_, a),
        ]
    s = b / (2 * c)  # M = c (R + s)² + a - c s², which needs no copy of R.
    calls = [
        *r.reflection(),
        partial(r.diagonal.add_, s * _LIFT),
        *m.symmetric_product(r, r, c / _LIFT**2),
        partial(m.diagonal.add_, a - c * s * s),
    ]
    if not spare:
        return calls
    saved = spare.whole[:, 0]  # Taking s away again would not give R's low bits back.
    return [partial(saved.copy_, r.diagonal), *calls, partial(r.diagonal.copy_, saved)]


class _Batch:
    """The X of one kind. It goes back and forth between its own memory and the directions'."""

    def __init__(self, kind: Kind, count: int, dtype: torch.dtype, scratch: Scratch) -> None:
        shape = count, kind.rows, kind.columns
        self.kind, self._is_tall = kind, kind.rows > kind.columns
        self.directions = scratch.take(torch.float32, *shape)
        self.x = scratch.take(dtype, *shape)
        self._spare = self.directions.view(-1).view(dtype)[: self.x.numel()].view(shape)
        self.gram_factors, self._spare_factors = map(self._factors_of, (self.x, self._spare))

    def normalization(self, scratch: Scratch) -> list[Call]:
        """Line by line first, since one long sum in float32 loses its later terms."""
        count, side, norm = len(self.x), self.kind.side, torch.linalg.vector_norm
        lines, norms = scratch.take(torch.float32, count, side), scratch.take(torch.float32, count)
        return [
            partial(norm, self.directions.view(count, side, -1), dim=2, out=lines),
            partial(norm, lines, dim=1, out=norms),
            *normalizing(self.x, self.directions, norms, max(self.kind.eps, _LEAST_NORM), _LIFT),
        ]

    def multiplication(self, q: Tensor, scale: float) -> Call:
        """Also moves `x` to where the product will be."""
        factors = (self.x, q.mT) if self._is_tall else (q, self.x)
        self.x, self._spare = self._spare, self.x
        self.gram_factors, self._spare_factors = self._spare_factors, self.gram_factors
        return product(self.x, *factors, scale)

    def _factors_of(self, x: Tensor) -> tuple[Operand, Operand]:
        wide, tall = (x.mT, x) if self._is_tall else (x, x.mT)
        return Operand(wide, self.kind.side), Operand(tall, self.kind.side)


def _runs(polynomials: Sequence[Triple], longest: int) -> Iterator[tuple[Triple, ...]]:
    run: list[Triple] = []
    growth = 1.0
    for each in polynomials:
        if run and (len(run) == longest or growth * abs(each[0]) > _MOST_GROWTH):
            yield tuple(run)
            run, growth = [], 1.0
        run.append(each)
        growth *= abs(each[0])
    if run:
        yield tuple(run)
