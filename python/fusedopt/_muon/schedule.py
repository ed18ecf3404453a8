"""Deals the parameters of a step out to waves, and each sharded one to a rank.

A sharded wave follows from shapes and placements alone, so every rank makes the same collectives.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._distributed import Span, inner, is_dtensor
from .iteration import bytes_for, dtype_on
from .matrices import Cutter, Kind
from .scratch import room_for

SCRATCH_BYTES = 950_000_000
_PLAIN = Tensor, torch.nn.Parameter


class Job(NamedTuple):
    """One parameter."""

    index: int  # type: ignore[assignment]
    group: int
    param: Tensor
    dense: Tensor  # This rank's part.
    kind: Kind
    shape: tuple[int, ...]  # Of what its owner orthogonalizes.
    span: Span | None  # The ranks that hold pieces of its matrices...
    axis: int  # ...which are cut along this.

    @property
    def matrices(self) -> int:
        return math.prod(self.shape) // self.kind.size


class Wave(NamedTuple):
    """Parameters that are in the scratch memory together."""

    device: torch.device
    dtype: torch.dtype
    span: Span | None
    owned: list[list[Job]]  # By each rank of the span, or else by this one.
    bytes: int  # No rank needs more scratch than this.


def job_for(index: int, group: int, param: Tensor, cutter: Cutter) -> Job:
    """Raises ValueError with advice."""
    if type(param) in _PLAIN:
        return Job(index, group, param, param, cutter.cut(param), param.shape, None, 0)
    dense = inner(param)
    job = Job(index, group, param, dense, cutter.cut(param), dense.shape, None, 0)
    return _gathered(job, cutter.is_stack(param.shape)) if is_dtensor(param) else job


def _gathered(job: Job, is_stack: bool) -> Job:
    param: Any = job.param
    mesh, placements = param.device_mesh, param.placements
    # A stack that is cut between its matrices needs no exchange.
    cuts = [
        (dim, each)
        for dim, each in enumerate(placements)
        if mesh.size(dim) > 1
        and not each.is_replicate()
        and not (is_stack and getattr(each, "dim", None) == 0)
    ]
    if not cuts:
        return job
    dim, placement = cuts[0]
    if len(cuts) > 1 or type(placement).__name__ != "Shard":
        raise ValueError(
            f"it is placed as {placements}, and Muon can gather a matrix along only one "
            "dimension of a mesh. Shard it with fully_shard alone, or use AdamW for it"
        )
    shape = list(job.shape)
    shape[placement.dim] = param.shape[placement.dim]
    return job._replace(shape=tuple(shape), span=Span(mesh, (dim,)), axis=placement.dim)


def waves_of(jobs: Iterable[Job]) -> Iterator[Wave]:
    alike: dict[tuple[Any, ...], list[Job]] = defaultdict(list)
    for job in jobs:
        alike[job.dense.device, job.span, job.group, job.param.shape, job.shape, job.axis].append(
            job
        )
    places: dict[tuple[torch.device, Span | None], list[list[Job]]] = defaultdict(list)
    for (device, span, *_), run in alike.items():
        if 0 not in run[0].shape:
            places[device, span].append(run)
    for (device, span), runs in places.items():
        # The dearest first, so that the cheap ones can even out the ranks.
        runs.sort(key=lambda run: (_cost(run[0].kind), run[0].kind), reverse=True)
        yield from _waves(device, span, runs)


def _waves(device: torch.device, span: Span | None, runs: Iterable[list[Job]]) -> Iterator[Wave]:
    """The jobs of a run have one shape and one kind."""
    dtype, ranks = dtype_on(device), span.size if span else 1
    owned: list[list[Job]] = [[] for _ in range(ranks)]
    work, held, shared = [0] * ranks, [0] * ranks, 0
    for run in runs:
        kind, shape, matrices = run[0].kind, run[0].shape, run[0].matrices
        cost, own = matrices * _cost(kind), bytes_for(kind, matrices, torch.finfo(dtype).bits // 8)
        if span or not all(job.dense.is_contiguous() for job in run):
            own += room_for(math.prod(shape), 4)  # Its pieces as they arrive, or a strided copy.
        length = shape[run[0].axis]
        piece = room_for(math.prod(shape) // length * -(-length // ranks), 4)
        everyones = 2 * piece if span else 0  # A piece as it leaves, and a strided copy.
        for job in run:
            owner = work.index(min(work))
            if max(*held, held[owner] + own) + shared + everyones > SCRATCH_BYTES and any(held):
                yield Wave(device, dtype, span, owned, max(held) + shared)
                owned, held, shared = [[] for _ in range(ranks)], [0] * ranks, 0
            owned[owner].append(job)
            work[owner] += cost
            held[owner] += own
            shared += everyones
    yield Wave(device, dtype, span, owned, max(held) + shared)


def _cost(kind: Kind) -> int:
    """In proportion to the arithmetic of five steps."""
    return kind.side * min(4 * kind.size + 14 * kind.side**2, 10 * kind.size + 5 * kind.side**2)
