"""All parameters are updated at once, so two that share memory would race."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._distributed import inner
from .._engine import Group, name_of, refused
from .memory import lacks_memory, span_of


class _Extent(NamedTuple):
    device: int
    start: int
    end: int
    place: int  # Among all of the optimizer's parameters.
    tensor: Tensor


def refuse_shared_memory(groups: Sequence[Group], stateful: Container[Tensor]) -> None:
    """Among the parameters that are updated now or have been, whatever their strides."""
    everyone = enumerate(param for group in groups for param in group["params"])
    dense = [(i, inner(p)) for i, p in everyone if p.grad is not None or p in stateful]
    extents = sorted(_extent(i, tensor) for i, tensor in dense if _has_memory(tensor))
    for cluster in _clusters(extents):
        if second := _first_to_collide(cluster):
            first = next(each for each in cluster if _first_to_collide([each, second]))
            cause = f"it shares memory with {name_of(groups, first.place)}"
            raise refused(groups, second.place, f"{cause}; tied weights must be one Parameter")


def _has_memory(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0
    return is_dense and tensor.data_ptr() != 0 and not lacks_memory(tensor)


def _extent(place: int, tensor: Tensor) -> _Extent:
    start = tensor.data_ptr()
    return _Extent(tensor.get_device(), start, start + span_of(tensor), place, tensor)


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
