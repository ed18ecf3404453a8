"""Deals the parameters of a step out to waves, and each sharded one to a rank.

A sharded wave follows from shapes and placements alone, so every rank makes the same collectives.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .._base import codes
from .._distributed import Span
from .iteration import bytes_for, dtype_on
from .jobs import Job
from .matrices import Kind
from .scratch import room_for

SCRATCH_BYTES = 950_000_000


class Wave(NamedTuple):
    """Parameters that are in the scratch memory together."""

    device: torch.device
    dtype: torch.dtype
    span: Span | None
    owned: list[list[Job]]  # By each rank of the span, or else by this one.
    bytes: int  # No rank needs more scratch than this.


def waves_of(jobs: Iterable[Job]) -> Iterator[Wave]:
    alike: dict[tuple[Any, ...], list[Job]] = defaultdict(list)
    for job in jobs:
        sharding = job.span and (job.param.shape, job.axis)
        alike[job.dense.device, job.span, job.group, job.shape, sharding].append(job)
    places: dict[tuple[torch.device, Span | None], list[list[Job]]] = defaultdict(list)
    for (device, span, *_), run in alike.items():
        if 0 not in run[0].shape:
            places[device, span] += _in_parts(run)
    for (device, span), runs in places.items():
        # The dearest first, so that the cheap ones can even out the ranks.
        runs.sort(key=lambda run: (_cost(run[0].kind), run[0].kind), reverse=True)
        yield from _waves(device, span, runs)


def _in_parts(run: list[Job]) -> list[list[Job]]:
    """Cuts parameters that are too large for a wave between their matrices."""
    first = run[0]
    if _bytes_for(run, first.matrices) <= SCRATCH_BYTES or not all(job.has_parts for job in run):
        return [run]
    # A part holds whole matrices, and whole blocks of 8-bit state.
    length, slab = first.shape[0], math.prod(first.shape[1:])
    unit = math.lcm(first.kind.size, codes.BLOCK, slab)
    each = max(SCRATCH_BYTES // _bytes_for(run, unit // first.kind.size), 1) * unit // slab
    return [[job.part(start, each) for job in run] for start in range(0, length, each)]


def _waves(device: torch.device, span: Span | None, runs: Iterable[list[Job]]) -> Iterator[Wave]:
    """The jobs of a run have one shape and one kind."""
    dtype, ranks = dtype_on(device), span.size if span else 1
    owned: list[list[Job]] = [[] for _ in range(ranks)]
    work, held, shared = [0] * ranks, [0] * ranks, 0
    for run in runs:
        shape, matrices = run[0].shape, run[0].matrices
        cost, own = matrices * _cost(run[0].kind), _bytes_for(run, matrices)
        length = shape[run[0].axis]
        piece = room_for(math.prod(shape) // length * -(-length // ranks), 4)
        everyones = 2 * piece if span else 0  # A piece as it leaves, and a strided copy.
        while run:
            owner = work.index(min(work))
            if max(*held, held[owner] + own) + shared + everyones > SCRATCH_BYTES and any(held):
                yield Wave(device, dtype, span, owned, max(held) + shared)
                owned, held, shared = [[] for _ in range(ranks)], [0] * ranks, 0
            count = 1 if span else max((SCRATCH_BYTES - held[owner]) // own, 1)
            dealt, run = run[:count], run[count:]
            owned[owner] += dealt
            work[owner] += cost * len(dealt)
            held[owner] += own * len(dealt)
            shared += everyones
    yield Wave(device, dtype, span, owned, max(held) + shared)


def _bytes_for(run: list[Job], matrices: int) -> int:
    """The scratch that so many matrices of these jobs take on the rank that owns them."""
    first = run[0]
    own = bytes_for(first.kind, matrices, torch.finfo(dtype_on(first.dense.device)).bits // 8)
    if first.span or not all(job.dense.is_contiguous() for job in run):
        own += room_for(matrices * first.kind.size, 4)  # Pieces as they arrive, or a strided copy.
    return own


def _cost(kind: Kind) -> int:
    """In proportion to the arithmetic of five steps."""
    return kind.side * min(4 * kind.size + 14 * kind.side**2, 10 * kind.size + 5 * kind.side**2)
