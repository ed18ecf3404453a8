"""DTensor parameters: the kernels update the local shards, and the ranks add up their norms."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._errors import refused
from ._hyper import Scalar, Storage
from ._native import Group, State, Step

_STATE_KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step", "remainder", "master")


def _dtensor_class() -> Any:
    """None until someone has imported it, which takes a second."""
    module = sys.modules.get("torch.distributed.tensor._api")
    module = module or sys.modules.get("torch.distributed._tensor.api")  # Before torch 2.5.
    return getattr(module, "DTensor", None)


def is_dtensor(value: Any) -> bool:
    dtensor = _dtensor_class()
    return dtensor is not None and isinstance(value, dtensor)


def local(value: Any) -> Tensor:
    """A DTensor's shard on this rank. Anything else is returned as it is."""
    shard: Tensor = getattr(value, "_local_tensor", value)
    return shard


class Shards:
    """The DTensor parameters of one step, and that step's collectives.

    The collectives follow from the parameters' placements alone. So every rank makes the same
    calls, whatever its gradients, and even if it refuses the step.
    """

    @classmethod
    def find(cls, groups: Sequence[Group]) -> "Shards | None":
        dtensor = _dtensor_class()
        if dtensor is None or not dist.is_initialized():
            return None
        types = {kind for group in groups for kind in set(map(type, group["params"]))}
        return cls(groups, dtensor) if any(issubclass(kind, dtensor) for kind in types) else None

    def __init__(self, groups: Sequence[Group], dtensor: type[Any]) -> None:
        self._groups = groups
        # A sharding is a mesh and the dimensions of it that split a tensor. 0 is for whole tensors.
        self._shardings: dict[tuple[Any, tuple[int, ...]], int] = {}
        self._members: dict[tuple[int, int], dict[int, Any]] = {}
        self._meshes: dict[Any, None] = {}
        index = 0
        for number, group in enumerate(groups):
            for param in group["params"]:
                if isinstance(param, dtensor):
                    self._members.setdefault((number, self._sharding(param)), {})[index] = param
                index += 1

    def _sharding(self, param: Any) -> int:
        mesh = param.device_mesh
        self._meshes[mesh] = None
        split = tuple(dim for dim, how in enumerate(param.placements) if not how.is_replicate())
        return self._shardings.setdefault((mesh, split), len(self._shardings) + 1) if split else 0

    def fill(self, step: Step, storages: Sequence[Storage], state: State) -> None:
        """Adds the local shards in place of the DTensors, which the backend has refused."""
        ours = {index for members in self._members.values() for index in members}
        step.refusals[:] = [refusal for refusal in step.refusals if refusal[0] not in ours]
        for (number, sharding), members in self._members.items():
            active = {index: param for index, param in members.items() if param.grad is not None}
            for index, param in active.items():
                self._check_placements(index, param)
            entries = [state.get(param, {}) for param in active.values()]
            columns = {key: [local(entry.get(key)) for entry in entries] for key in _STATE_KEYS}
            columns["param"] = [local(param) for param in active.values()]
            columns["grad"] = [local(param.grad) for param in active.values()]
            step.add_columns(number, storages[number], list(active), columns, sharding)

    def _check_placements(self, index: int, param: Any) -> None:
        if any(how.is_partial() for how in param.placements):
            raise refused(self._groups, index, f"its placements are {param.placements}")
        if getattr(param.grad, "placements", None) != param.placements:
            raise refused(self._groups, index, "its gradient is not placed like it")

    def agree(
        self, squares: Sequence[tuple[int, Tensor]], found_inf: Scalar | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the squared norm over all ranks, and whether any of them skips the step.

        `squares` has this rank's sums, each with its sharding.
        """
        device = self._device()
        total = torch.zeros((), dtype=torch.float64, device=device)
        stop = total + (0.0 if found_inf is None else local(found_inf))
        for mesh in self._meshes:
            counted = self._counted_here(mesh)
            ours = sum((s.to(device) for key, s in squares if key in counted), total.new_zeros(()))
            pair = torch.stack([ours, stop.reshape(())])
            for dim in range(mesh.ndim):
                dist.all_reduce(pair, group=mesh.get_group(dim))
            total, stop = total + pair[0], pair[1]
        return sum((s.to(device) for key, s in squares if key == 0), total), stop

    def _counted_here(self, mesh: Any) -> set[int]:
        """Of the ranks that hold the same shard, only the first counts it."""
        place = mesh.get_coordinate()
        return {
            sharding
            for (owner, split), sharding in self._shardings.items()
            if owner == mesh and not any(at for dim, at in enumerate(place) if dim not in split)
        }

    def add_up(self, squares: Sequence[tuple[int, Tensor]], param_count: int) -> None:
        """Turns each shard's sums of squares into those of its whole tensor, in place."""
        device = self._device()
        for (mesh, split), sharding in self._shardings.items():
            ours = [tensor for key, tensor in squares if key == sharding]
            zeros = torch.zeros(param_count, 2, dtype=torch.float64, device=device)
            whole = sum((tensor.to(device) for tensor in ours), zeros)
            for dim in split:
                dist.all_reduce(whole, group=mesh.get_group(dim))
            for tensor in ours:
                tensor.copy_(whole)

    def abstain(self, layerwise: bool, param_count: int) -> None:
        """Takes part in a step that this rank has refused, and makes the others skip it."""
        self.agree([], 1.0)
        if layerwise:
            self.add_up([], param_count)

    def _device(self) -> torch.device:
        return torch.device(next(iter(self._meshes)).device_type)
