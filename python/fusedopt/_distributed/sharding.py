"""DTensor parameters: the kernels update the local shards, and the ranks add up their norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine import Scalar, Squares
from .collectives import Span, accumulate
from .dtensor import Mesh, is_elsewhere, local

# A sharding numbers the Span over which a tensor is split. These stand for the other cases.
WHOLE = 0  # This rank has every element.
ELSEWHERE = -1  # This rank is not in the tensor's mesh.
PARTIAL = -2  # The tensor is a sum over ranks.


class Shards:
    """How the DTensor parameters of one update are split, and that update's collectives.

    Those follow from the parameters' placements alone. So every rank makes the same calls, even
    one that lacks some gradients or refuses the update.
    """

    def __init__(self, param_count: int, skips_by_tensor: bool) -> None:
        self._param_count, self._skips_by_tensor = param_count, skips_by_tensor
        self._known: dict[tuple[int, Any], int] = {}
        self._spans: dict[Span, int] = {}
        self._meshes: list[Mesh] = []  # Those with this rank in them.
        self._device = torch.device("cpu")  # Of the shards, which offloading takes off the mesh's.

    def sharding_of(self, param: Any) -> int:
        """Every parameter has to be shown here, in order, before any collective."""
        spec = param._spec
        key = id(spec.mesh), spec.placements
        sharding = self._known.get(key)
        if sharding is None:
            sharding = self._known[key] = self._classify(param)
        return sharding

    def _classify(self, param: Any) -> int:
        mesh, placements = param.device_mesh, param.placements
        if is_elsewhere(param):
            return ELSEWHERE
        if not self._meshes:
            self._device = local(param).device
        if mesh not in self._meshes:
            self._meshes.append(mesh)
        if any(placement.is_partial() for placement in placements):
            return PARTIAL
        dims = tuple(
            dim for dim, placement in enumerate(placements) if not placement.is_replicate()
        )
        return self._spans.setdefault(Span(mesh, dims), len(self._spans) + 1) if dims else WHOLE

    def agree(
        self, squares: Squares, found_inf: Scalar | None, spoilt: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns the squared norm over all ranks, and whether any of them skips the update.

        Replicas count once because they are averaged. Picking one instead would miss an infinity
        in another, and whole tensors that differ would give each rank a norm of its own.
        Each of `spoilt` gets the marks of all ranks.
        """
        length = 2 + self._param_count * self._skips_by_tensor
        message = torch.zeros(length, dtype=torch.float64, device=self._device)
        total, skip, marks = message[0], message[1], message[2:]
        accumulate(marks, spoilt)
        if isinstance(found_inf, Tensor):
            accumulate(skip, [local(found_inf).reshape(())])
        elif found_inf:
            skip.fill_(1.0)
        accumulate(total, _of(WHOLE, squares))
        # The widest mesh goes last, so that it evens out what the meshes within it brought.
        for mesh in sorted(self._meshes, key=lambda mesh: mesh.size()):
            everyone = Span.whole(mesh)
            total /= everyone.size  # Each of them brings the total so far.
            for span, sharding in self._spans.items():
                if span.mesh == mesh:
                    accumulate(total, _of(sharding, squares), span.size / everyone.size)
            everyone.sum_in_place(message)
        _hand_out(marks, spoilt)
        return total, skip

    def add_up(self, squares: Squares) -> None:
        """Turns each shard's sums of squares into those of its whole tensor, in place."""
        for span, sharding in self._spans.items():
            ours = _of(sharding, squares)
            if len(ours) == 1 and ours[0].device == self._device:
                span.sum_in_place(ours[0])
                continue
            whole = torch.zeros(self._param_count, 2, dtype=torch.float64, device=self._device)
            accumulate(whole, ours)
            span.sum_in_place(whole)
            _hand_out(whole, ours)

    def abstain(self, layerwise: bool) -> None:
        """Takes part in an update that this rank has refused, and makes the others skip it."""
        self.agree([], 1.0, [])
        if layerwise:
            self.add_up([])


def _hand_out(result: Tensor, targets: Sequence[Tensor]) -> None:
    for target in targets:
        target.copy_(result, non_blocking=not target.is_cpu)


def _of(sharding: int, squares: Squares) -> list[Tensor]:
    return [tensor for owner, tensor in squares if owner == sharding]
