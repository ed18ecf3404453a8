"""What a step has to do for each parameter: which matrices, and which ranks hold their pieces."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import codes
from .._distributed import Span, inner, is_dtensor
from .matrices import Cutter, Kind

_PLAIN = Tensor, torch.nn.Parameter


class Job(NamedTuple):
    """One parameter, or some of its matrices."""

    index: int  # type: ignore[assignment]
    group: int
    param: Tensor
    dense: Tensor  # This rank's part.
    kind: Kind
    shape: tuple[int, ...]  # Of what its owner orthogonalizes.
    span: Span | None  # The ranks that hold pieces of its matrices...
    axis: int  # ...which are cut along this.
    start: int | None = None  # Where `dense` starts along the first axis, if it is a part.

    @property
    def matrices(self) -> int:
        return math.prod(self.shape) // self.kind.size

    @property
    def has_parts(self) -> bool:
        """Whether a stretch of its first axis is one of its state too, and stays on this rank."""
        return not self.span and self.dense.stride(0) == max(self.dense.stride())

    def part(self, start: int, length: int) -> Job:
        dense = self.dense[start : start + length]
        return self._replace(dense=dense, shape=dense.shape, start=start)

    def part_of(self, whole: Tensor) -> Tensor:
        """What belongs to `dense` in a tensor that is shaped like this rank's parameter."""
        return whole if self.start is None else whole.narrow(0, self.start, len(self.dense))

    def part_of_state(self, key: str, whole: Tensor) -> Tensor:
        if key == codes.LENGTH:
            return codes.as_length(self.dense.numel())
        if key == codes.HEADERS:
            first = codes.block_count((self.start or 0) * math.prod(self.shape[1:]))
            return whole.narrow(0, first, codes.block_count(self.dense.numel()))
        return whole if key == "step" else self.part_of(whole)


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
