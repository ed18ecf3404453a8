"""All parameters are updated at once, so two that share memory would race."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._distributed import inner
from ..._engine import Group, lacks_memory, name_of, refused, span_of
from ..state import Member


class _Extent(NamedTuple):
    device: int
    start: int
    end: int
    number: int  # Among all of the optimizer's parameters.
    tensor: Tensor


class OverlapCheck:
    def __init__(self) -> None:
        self._last_apart: object = None

    def check(self, groups: Sequence[Group], members: Sequence[Member]) -> None:
        """Refuses members that share memory, whatever their strides."""
        dense = [(member.number, inner(member.param)) for member in members]
        dense = [(i, t) for i, t in dense if t.layout == torch.strided and not t.is_nested]
        whereabouts = [(t.data_ptr(), t.shape, t.stride()) for _, t in dense]
        if whereabouts == self._last_apart:
            return
        extents = sorted(_extent(i, tensor) for i, tensor in dense if _has_memory(tensor))
        for cluster in _clusters(extents):
            if second := _first_to_collide(cluster):
                first = next(each for each in cluster if _first_to_collide([each, second]))
                cause = f"it shares memory with {name_of(groups, first.number)}"
                raise refused(groups, second.number, f"{cause}; tied weights must be one Parameter")
        self._last_apart = whereabouts


def _has_memory(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.data_ptr() != 0 and not lacks_memory(tensor)


def _extent(number: int, tensor: Tensor) -> _Extent:
    start = tensor.data_ptr()
    return _Extent(tensor.get_device(), start, start + span_of(tensor), number, tensor)


def _clusters(extents: list[_Extent]) -> Iterator[list[_Extent]]:
    """Runs of sorted extents in which each starts inside an earlier one."""
    cluster: list[_Extent] = []
    reach = (-math.inf, 0)
    for extent in extents:
        if cluster and (extent.device, extent.start) >= reach:
            yield cluster
            cluster = []
        cluster.append(extent)
        reach = max(reach, (extent.device, extent.end))
    yield cluster


def _first_to_collide(cluster: list[_Extent]) -> _Extent | None:
    """Views with gaps can interleave, so each in turn marks its memory on a map of the cluster."""
    if len(cluster) < 2:
        return None
    start = cluster[0].start
    sizes = [extent.tensor.element_size() for extent in cluster]
    unit = math.gcd(*sizes, *(extent.start - start for extent in cluster))
    length = (max(extent.end for extent in cluster) - start) // unit
    taken = torch.zeros(length, dtype=torch.bool, device="cpu")
    for extent, size in zip(cluster, sizes):
        units = size // unit
        shape = (*extent.tensor.shape, units)
        strides = (*(stride * units for stride in extent.tensor.stride()), 1)
        marks = taken.as_strided(shape, strides, (extent.start - start) // unit)
        if marks.any():
            return extent
        marks.fill_(True)
    return None
