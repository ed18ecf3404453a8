"""The memory that the waves of a step use in turn."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

ALIGNMENT = 256


def room_for(elements: int, element_size: int) -> int:
    return -(-elements * element_size // ALIGNMENT) * ALIGNMENT


class Scratch:
    """Hands out the bytes of `memory` from its start."""

    def __init__(self, memory: Tensor) -> None:
        self._memory, self._used = memory, 0

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        elements, element_size = math.prod(shape), torch.finfo(dtype).bits // 8
        taken = self._memory.narrow(0, self._used, elements * element_size)
        self._used += room_for(elements, element_size)
        return taken.view(dtype).view(shape)


def cut(tensor: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of these shapes, which together fill a contiguous tensor."""
    if shapes and shapes.count(shapes[0]) == len(shapes):  # This makes half as many tensors.
        return list(tensor.view(len(shapes), *shapes[0]).unbind())
    pieces = tensor.view(-1).split_with_sizes(list(map(math.prod, shapes))) if shapes else ()
    return [piece.view(shape) for piece, shape in zip(pieces, shapes)]
