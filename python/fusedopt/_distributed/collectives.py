"""Sums and exchanges among the ranks of a device mesh."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .dtensor import Mesh


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Span(NamedTuple):
    """The ranks that differ from this one only along `dims` of `mesh`."""

    mesh: Mesh
    dims: tuple[int, ...]

    @classmethod
    def whole(cls, mesh: Mesh) -> Span:
        return cls(mesh, tuple(range(mesh.ndim)))

    @property
    def size(self) -> int:
        return math.prod(map(self.mesh.size, self.dims))

    def sum_in_place(self, tensor: Tensor) -> None:
        groups = [self.mesh.get_group(dim) for dim in self.dims]
        detour = self._cannot_reach(tensor)
        carried = tensor.to(self.mesh.device_type, non_blocking=True) if detour else tensor
        for group in groups:
            dist.all_reduce(carried, group=group)
        if detour:
            tensor.copy_(carried)

    def exchange(self, sent: Tensor, sizes: list[int], got: Tensor, got_sizes: list[int]) -> None:
        """An all-to-all, for a span of one dimension. The sizes are those for each rank."""
        (group,) = map(self.mesh.get_group, self.dims)
        if not self._cannot_reach(sent):
            dist.all_to_all_single(got, sent, got_sizes, sizes, group)
            return
        carried = torch.empty_like(got, device=self.mesh.device_type)
        dist.all_to_all_single(carried, sent.to(carried.device), got_sizes, sizes, group)
        got.copy_(carried)

    def _cannot_reach(self, tensor: Tensor) -> bool:
        """Offloaded shards are on the CPU, where NCCL cannot. Only then is there a wait."""
        # In torch 2.6 and 2.7 a subgroup's configuration also names backends that it lacks.
        groups = map(self.mesh.get_group, self.dims)
        return tensor.is_cpu and not all(tensor.device in group._device_types for group in groups)

    def summed(self, tensors: Sequence[Tensor], divisor: int) -> list[Tensor]:
        """New tensors, each the sum over the ranks divided by `divisor`."""
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        if divisor != 1:
            flat /= divisor
        self.sum_in_place(flat)
        pieces = flat.split([tensor.numel() for tensor in tensors])
        return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors)]


def accumulate(total: Tensor, terms: Iterable[Tensor], weight: float = 1.0) -> None:
    """Adds tensors from any device to `total`. Only a copy to the host has to wait."""
    for term in terms:
        total.add_(term.to(total.device, non_blocking=not total.is_cpu), alpha=weight)
