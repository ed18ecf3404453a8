"""All parameters are updated at once, so two that share memory would race."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._distributed import inner
from .._engine import Group, name_of, refused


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
    open_extents: list[_Extent] = []
    for extent in sorted(_extent(i, tensor) for i, tensor in dense if _has_memory(tensor)):
        open_extents = [
            other
            for other in open_extents
            if other.device == extent.device and other.end > extent.start
        ]
        for other in open_extents:
            if _overlap(other, extent):
                cause = f"it shares memory with {name_of(groups, other.place)}"
                raise refused(groups, extent.place, f"{cause}; tied weights must be one Parameter")
        open_extents.append(extent)


def _has_memory(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.layout == torch.strided and tensor.data_ptr() != 0


def _extent(place: int, tensor: Tensor) -> _Extent:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start = tensor.data_ptr()
    end = start + (last + 1) * tensor.element_size()
    return _Extent(tensor.get_device(), start, end, place, tensor)


def _overlap(first: _Extent, second: _Extent) -> bool:
    """Views with gaps can interleave, so this marks the one's memory and looks at the other's."""
    if first.end - first.start == first.tensor.numel() * first.tensor.element_size():
        return True
    sizes = first.tensor.element_size(), second.tensor.element_size()
    unit = math.gcd(*sizes, second.start - first.start)
    length = (max(first.end, second.end) - first.start) // unit
    marks = torch.zeros(length, dtype=torch.bool, device="cpu")

    def marks_of(extent: _Extent) -> Tensor:
        units = extent.tensor.element_size() // unit
        strides = [stride * units for stride in extent.tensor.stride()]
        offset = (extent.start - first.start) // unit
        return marks.as_strided((*extent.tensor.shape, units), (*strides, 1), offset)

    marks_of(first).fill_(True)
    return bool(marks_of(second).any())
