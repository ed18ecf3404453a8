"""Brings the shards of each matrix to the rank that owns it, and the result back, by all-to-all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .jobs import Job
from .schedule import Wave
from .scratch import Scratch, cut


class Exchange:
    """For one wave. Its buffers serve both ways, in float32 out and in the wave's dtype back."""

    def __init__(self, wave: Wave, scratch: Scratch) -> None:
        assert wave.span
        self._span, self._ranks = wave.span, range(wave.span.size)
        self._rank = wave.span.mesh.get_local_rank(*wave.span.dims)
        self.jobs = [job for jobs in wave.owned for job in jobs]
        self.own_jobs = wave.owned[self._rank]
        self._to_each = [sum(job.dense.numel() for job in jobs) for jobs in wave.owned]
        self._from_each = [
            sum(math.prod(self._shape_on(rank, job)) for job in self.own_jobs)
            for rank in self._ranks
        ]
        self._ours = scratch.take(torch.float32, sum(self._to_each))
        self._theirs = scratch.take(torch.float32, sum(self._from_each))

    def shards(self, dtype: torch.dtype) -> list[Tensor]:
        """Where this rank puts its part of each job's direction, or finds that of its result."""
        return cut(_as(self._ours, dtype), [job.dense.shape for job in self.jobs])

    def gather(self, wholes: Sequence[Tensor]) -> list[partial[Any]]:
        """`wholes` has a tensor for each of this rank's own jobs."""
        copies = [partial(part.copy_, piece) for part, piece in self._pairs(wholes, torch.float32)]
        return [self.collective(torch.float32, is_back=False), *copies]

    def scatter(self, wholes: Sequence[Tensor], dtype: torch.dtype) -> list[partial[Any]]:
        copies = [partial(piece.copy_, part) for part, piece in self._pairs(wholes, dtype)]
        return [*copies, self.collective(dtype, is_back=True)]

    def collective(self, dtype: torch.dtype, is_back: bool) -> partial[None]:
        ours = _as(self._ours, dtype), self._to_each
        theirs = _as(self._theirs, dtype), self._from_each
        return partial(self._span.exchange, *(theirs + ours if is_back else ours + theirs))

    def _pairs(self, wholes: Sequence[Tensor], dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """Each rank's part of each whole, with its place in the buffer."""
        parts = [
            whole.narrow(job.axis, *self._stretch(rank, job))
            for rank in self._ranks
            for job, whole in zip(self.own_jobs, wholes)
        ]
        return list(zip(parts, cut(_as(self._theirs, dtype), [part.shape for part in parts])))

    def _stretch(self, rank: int, job: Job) -> tuple[int, int]:
        """The start and the length of a rank's shard, as torch.chunk cuts them."""
        length = job.shape[job.axis]
        each = -(-length // len(self._ranks))
        start = min(rank * each, length)
        return start, min(each, length - start)

    def _shape_on(self, rank: int, job: Job) -> list[int]:
        shape = list(job.shape)
        shape[job.axis] = self._stretch(rank, job)[1]
        return shape


def _as(buffer: Tensor, dtype: torch.dtype) -> Tensor:
    return buffer.view(dtype)[: len(buffer)]
