"""The Newton-Schulz iteration on a batch of matrices, as a list of calls to torch.

With X wide and of norm 1, and R = X X', a step is X <- M X, where M = a + b R + c R R. Every R and
M is a symmetric polynomial of the first R. So a run of steps can stay with those small squares, as
R <- M R M, and multiply X once, by the product Q of its M. This is the Gram form of Dao's lab.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .matrices import Kind, Triple
from .scratch import Scratch, room_for

# Q magnifies the rounding errors of R, and grows by a in each step. Beyond this, R is formed anew.
_MOST_GROWTH, _LONGEST_RUN = 45.0, 3
_THIN = 128  # With so few rows those errors do not average out, and a run is one step shorter.
# X and R are kept this much larger than they are, or a large matrix would be subnormal in fp16.
_LIFT = 64.0
_LEAST_NORM = 1e-15  # Below it, squares have underflowed.
# A symmetric product with this many rows is formed in bands, each from the diagonal on.
_BANDED_FROM, _BANDS = 2048, 4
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


class Iteration:
    """Fill `directions` and make the `calls`, and `result` has the update without the rate."""

    def __init__(self, kind: Kind, count: int, dtype: torch.dtype, scratch: Scratch) -> None:
        shape = count, kind.rows, kind.columns
        self.directions = scratch.take(torch.float32, *shape)
        self.calls: list[partial[Any]] = []
        self._kind = kind
        x = scratch.take(dtype, *shape)
        self._normalize(x, scratch)
        spare = self.directions.view(-1).view(dtype)[: x.numel()].view(shape)
        self._squares = [scratch.take(dtype, count, kind.side, kind.side) for _ in range(_SQUARES)]

        # Staying with the squares saves work only on an oblong. And on the CPU, a setting of
        # torch's can have float32 multiplied as bf16.
        stays = 2 * kind.size > 3 * kind.side**2 and (x.is_cuda or dtype != torch.float32)
        runs = list(_runs(kind.polynomials, _LONGEST_RUN - (kind.side <= _THIN) if stays else 1))
        for number, run in enumerate(runs, start=1):
            q = self._factor(self._wide(x), run)
            scale = kind.gain / _LIFT if number == len(runs) else 1.0
            self._product(self._wide(spare), q, self._wide(x), scale)
            x, spare = spare, x
        if not runs:
            self.calls.append(partial(x.mul_, kind.gain / _LIFT))
        self.result = x

    def _wide(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self._kind.rows > self._kind.columns else x

    def _normalize(self, x: Tensor, scratch: Scratch) -> None:
        """Line by line first, since one long sum in float32 loses its later terms."""
        count, norm = len(x), torch.linalg.vector_norm
        lines = scratch.take(torch.float32, count, self._kind.side)
        norms = scratch.take(torch.float32, count)
        self.calls += [
            partial(norm, self.directions.view(count, self._kind.side, -1), dim=2, out=lines),
            partial(norm, lines, dim=1, out=norms),
            partial(norms.clamp_, min=max(self._kind.eps, _LEAST_NORM)),
            partial(norms.div_, _LIFT),
            partial(torch.div, self.directions, norms.view(count, 1, 1), out=x),
        ]

    def _factor(self, x: Tensor, run: Sequence[Triple]) -> Tensor:
        """Q, for these steps."""
        r, q, m, spare = self._squares
        self._symmetric(r, x, x.transpose(1, 2), 1 / _LIFT)
        for number, (a, b, c) in enumerate(run):
            target = m if number else q
            self._symmetric(target, r, r, c / _LIFT**2, plus=(r, b / _LIFT))
            self.calls.append(partial(target.diagonal(0, 1, 2).add_, a))
            if number + 1 < len(run):
                self._symmetric(spare, target, r)
                self._symmetric(r, spare, target)
            if number:
                self._symmetric(spare, m, q)
                q, spare = spare, q
        return q

    def _symmetric(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        scale: float = 1.0,
        plus: tuple[Tensor, float] | None = None,
    ) -> None:
        side = self._kind.side
        if side < _BANDED_FROM:
            return self._product(out, a, b, scale, plus)
        band = -(-side // (128 * _BANDS)) * 128
        for top in range(0, side, band):
            rows, end = slice(top, top + band), top + band
            more = plus and (plus[0][:, rows, top:], plus[1])
            self._product(out[:, rows, top:], a[:, rows], b[:, :, top:], scale, more)
            if end < side:
                self.calls.append(
                    partial(out[:, end:, rows].copy_, out[:, rows, end:].transpose(1, 2))
                )

    def _product(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        scale: float,
        plus: tuple[Tensor, float] | None = None,
    ) -> None:
        if out.stride(2) != 1:  # torch would make a copy.
            out, a, b = out.transpose(1, 2), b.transpose(1, 2), a.transpose(1, 2)
        term, weight = plus or (out, 0.0)
        self.calls.append(partial(torch.baddbmm, term, a, b, beta=weight, alpha=scale, out=out))


def _runs(polynomials: Sequence[Triple], longest: int) -> Iterator[list[Triple]]:
    run: list[Triple] = []
    growth = 1.0
    for each in polynomials:
        if run and (len(run) == longest or growth * abs(each[0]) > _MOST_GROWTH):
            yield run
            run, growth = [], 1.0
        run.append(each)
        growth *= abs(each[0])
    if run:
        yield run
