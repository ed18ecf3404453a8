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


def job_for(index: int, group: int, param: Any, cutter: Cutter) -> Job:
    """Raises ValueError with advice."""
    kind, dense = cutter.cut(param), inner(param)
    if is_dtensor(param):
        mesh, placements = param.device_mesh, param.placements
        # A stack that is cut between its matrices needs no exchange.
        within = [
            (dim, placement)
            for dim, placement in enumerate(placements)
            if mesh.size(dim) > 1
            and not placement.is_replicate()
            and not (cutter.is_stack(param.shape) and getattr(placement, "dim", None) == 0)
        ]
        if len(within) > 1 or any(type(each).__name__ != "Shard" for _, each in within):
            raise ValueError(
                f"it is placed as {placements}, and Muon can gather a matrix along only one "
                "dimension of a mesh. Shard it with fully_shard alone, or use AdamW for it"
            )
        for dim, placement in within:
            shape = list(dense.shape)
            shape[placement.dim] = param.shape[placement.dim]
            return Job(
                index, group, param, dense, kind, tuple(shape), Span(mesh, (dim,)), placement.dim
            )
    return Job(index, group, param, dense, kind, dense.shape, None, 0)


def waves_of(jobs: Iterable[Job]) -> Iterator[Wave]:
    places: dict[tuple[torch.device, Span | None], dict[Kind, list[Job]]] = defaultdict(dict)
    for job in jobs:
        if 0 not in job.shape:
            places[job.dense.device, job.span].setdefault(job.kind, []).append(job)
    for (device, span), by_kind in places.items():
        # The dearest first, so that the cheap ones can even out the ranks.
        kinds = sorted(by_kind, key=_cost, reverse=True)
        yield from _waves(device, span, (job for kind in kinds for job in by_kind[kind]))


def _waves(device: torch.device, span: Span | None, jobs: Iterable[Job]) -> Iterator[Wave]:
    dtype, ranks = dtype_on(device), span.size if span else 1
    element_size = torch.finfo(dtype).bits // 8
    owned: list[list[Job]] = [[] for _ in range(ranks)]
    work, held, shared = [0] * ranks, [0] * ranks, 0
    for job in jobs:
        owner, matrices = work.index(min(work)), job.matrices
        own, everyones = bytes_for(job.kind, matrices, element_size), 0
        whole = room_for(matrices * job.kind.size, 4)
        if (
            span
        ):  # The pieces as they arrive, and a piece as it leaves, with a copy if it is strided.
            length = job.shape[job.axis]
            own += whole
            everyones = 2 * room_for(matrices * job.kind.size // length * -(-length // ranks), 4)
        elif not job.dense.is_contiguous():
            own += whole
        if any(held) and max(*held, held[owner] + own) + shared + everyones > SCRATCH_BYTES:
            yield Wave(device, dtype, span, owned, max(held) + shared)
            owned, held, shared = [[] for _ in range(ranks)], [0] * ranks, 0
        owned[owner].append(job)
        work[owner] += matrices * _cost(job.kind)
        held[owner] += own
        shared += everyones
    yield Wave(device, dtype, span, owned, max(held) + shared)


def _cost(kind: Kind) -> int:
    """In proportion to the arithmetic of five steps."""
    return kind.side * min(4 * kind.size + 14 * kind.side**2, 10 * kind.size + 5 * kind.side**2)
