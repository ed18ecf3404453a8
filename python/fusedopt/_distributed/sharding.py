"""DTensor parameters: the kernels update the local shards, and the ranks add up their norms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from .._base.errors import refused
from .._engine.hyper import Scalar, Storage
from .._engine.native import Columns, Entry, Group, State, Step
from .collectives import Span, accumulate
from .dtensor import Mesh, Spec, dtensor_class, local, misfit, shard_if_placed
from .partial_grads import completed

# A sharding numbers the Span over which a tensor is split. These stand for the other cases.
WHOLE = 0  # This rank has every element.
_ELSEWHERE = -1  # This rank is not in the tensor's mesh.
_PARTIAL = -2  # The tensor is a sum over ranks.

Squares = Sequence[tuple[int, Tensor]]  # This rank's sums of squares, each with its sharding.


class _Batch(NamedTuple):
    """The parameters of one group and one sharding that have gradients."""

    indices: list[int]
    params: list[Any]
    grads: list[Tensor | None]  # Local; None where the gradient is not placed like the parameter.


class Shards:
    """The DTensor parameters of one step, and that step's collectives.

    Partial gradients are summed at once, before anything can refuse the step. The other
    collectives follow from the parameters' placements alone. So every rank makes the same calls,
    even one that lacks some gradients or refuses the step.
    """

    @classmethod
    def find(cls, groups: Sequence[Group]) -> "Shards | None":
        dtensor = dtensor_class()
        if dtensor is None or not dist.is_initialized():
            return None
        for group in groups:
            if any(issubclass(kind, dtensor) for kind in set(map(type, group["params"]))):
                return cls(groups, dtensor)
        return None

    def __init__(self, groups: Sequence[Group], dtensor: type[Any]) -> None:
        self._groups = groups
        self._shardings: dict[int, int] = {}  # By the index of each DTensor parameter.
        self._spans: dict[Span, int] = {}
        self._meshes: list[Mesh] = []  # Those with this rank in them.
        self._device = torch.device("cpu")  # Of the shards, which offloading takes off the mesh's.
        self._batches: dict[tuple[int, int], _Batch] = {}

        known: dict[tuple[int, Any], int] = {}
        misplaced = {}
        first = 0
        for number, group in enumerate(groups):
            for index, param in enumerate(group["params"], first):
                if not isinstance(param, dtensor):
                    continue
                spec = param._spec
                key = id(spec.mesh), spec.placements
                sharding = known.get(key)
                if sharding is None:
                    sharding = known[key] = self._classify(param)
                self._shardings[index] = sharding
                grad = param.grad
                if grad is None or sharding == _ELSEWHERE:
                    continue
                batch = self._batches.get((number, sharding))
                if batch is None:
                    batch = self._batches[number, sharding] = _Batch([], [], [])
                shard = shard_if_placed(grad, spec)
                if shard is None:
                    misplaced[index] = param
                batch.indices.append(index)
                batch.params.append(param)
                batch.grads.append(shard)
            first += len(group["params"])
        self._completed = completed(misplaced)

    def _classify(self, param: Any) -> int:
        mesh, placements = param.device_mesh, param.placements
        if mesh.get_coordinate() is None:
            return _ELSEWHERE
        if not self._meshes:
            self._device = local(param).device
        if mesh not in self._meshes:
            self._meshes.append(mesh)
        if any(placement.is_partial() for placement in placements):
            return _PARTIAL
        dims = tuple(
            dim for dim, placement in enumerate(placements) if not placement.is_replicate()
        )
        return self._spans.setdefault(Span(mesh, dims), len(self._spans) + 1) if dims else WHOLE

    def check_can_clip(self) -> None:
        """No collective brings this rank the norm of a mesh that it is not in."""
        absent = [index for index, sharding in self._shardings.items() if sharding == _ELSEWHERE]
        if 0 < len(absent) < sum(len(group["params"]) for group in self._groups):
            raise refused(
                self._groups,
                absent[0],
                "this rank is outside its mesh, so max_grad_norm would clip the rank's other "
                "parameters by an incomplete norm; give each mesh an optimizer of its own",
            )

    def fill(self, step: Step, storages: Sequence[Storage], state: State) -> None:
        """Adds the local shards in place of the DTensors, which the backend has refused."""
        ours = self._shardings
        step.refusals[:] = [refusal for refusal in step.refusals if refusal[0] not in ours]
        for (number, sharding), (indices, params, grads) in self._batches.items():
            if sharding == _PARTIAL:
                cause = f"it is placed as {params[0].placements}, and an update is not linear"
                raise refused(self._groups, indices[0], cause)
            columns = {
                "param": list(map(local, params)),
                "grad": [
                    self._completed_grad(index, param) if grad is None else grad
                    for index, param, grad in zip(indices, params, grads, strict=True)
                ],
                **_state_columns(params, state, storages[number]),
            }
            step.add_columns(number, storages[number], indices, columns, sharding)

    def _completed_grad(self, index: int, param: Any) -> Tensor:
        if index in self._completed:
            return self._completed[index]
        fault = misfit(param.grad, param) or (
            f"is placed as {param.grad.placements}, not as {param.placements}; "
            "redistribute it before the step"
        )
        raise refused(self._groups, index, f"its gradient {fault}")

    def agree(self, squares: Squares, found_inf: Scalar | None) -> tuple[Tensor, Tensor]:
        """Returns the squared norm over all ranks, and whether any of them skips the step.

        Replicas count once because they are averaged. Picking one instead would miss an infinity
        in another, and whole tensors that differ would give each rank a norm of its own.
        """
        pair = torch.zeros(2, dtype=torch.float64, device=self._device)
        total, skip = pair.unbind()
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
            everyone.sum_in_place(pair)
        return total, skip

    def add_up(self, squares: Squares, param_count: int) -> None:
        """Turns each shard's sums of squares into those of its whole tensor, in place."""
        for span, sharding in self._spans.items():
            ours = _of(sharding, squares)
            if len(ours) == 1 and ours[0].device == self._device:
                span.sum_in_place(ours[0])
                continue
            whole = torch.zeros(param_count, 2, dtype=torch.float64, device=self._device)
            accumulate(whole, ours)
            span.sum_in_place(whole)
            for tensor in ours:
                tensor.copy_(whole, non_blocking=not tensor.is_cpu)

    def abstain(self, layerwise: bool, param_count: int) -> None:
        """Takes part in a step that this rank has refused, and makes the others skip it."""
        self.agree([], 1.0)
        if layerwise:
            self.add_up([], param_count)

    def mark_written(self) -> None:
        """Autograd watches a DTensor's own version counter; the backend raises its shard's."""
        for batch in self._batches.values():
            try:
                increment_version(batch.params)
            except RuntimeError:  # Older releases take one tensor at a time.
                for param in batch.params:
                    increment_version(param)


def _of(sharding: int, squares: Squares) -> list[Tensor]:
    return [tensor for owner, tensor in squares if owner == sharding]


def _state_columns(params: list[Any], state: State, storage: Storage) -> Columns:
    """State that is not placed like its parameter goes in as missing, and so gets mended."""
    nothing: Entry = {}
    entries = [state.get(param, nothing) for param in params]
    specs: list[Spec] = [param._spec for param in params]
    keys = ["exp_avg", "exp_avg_sq"]
    keys += ["max_exp_avg_sq"] if storage.amsgrad else []
    keys += ["remainder", "master"] if storage.master_weights else []
    columns: dict[str, list[Any]] = {
        key: list(map(shard_if_placed, [entry.get(key) for entry in entries], specs))
        for key in keys
    }
    columns["step"] = [entry.get("step") for entry in entries]
    return columns
