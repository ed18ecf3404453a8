"""Looks inside DTensors without importing them, which takes a second."""

import sys
from typing import Any

from torch import Tensor

Mesh = Any  # A DeviceMesh.
Spec = Any  # A DTensor's `_spec`: its mesh and its placements.


def dtensor_class() -> Any:
    """None until someone has imported it."""
    module = sys.modules.get("torch.distributed.tensor._api")
    module = module or sys.modules.get("torch.distributed._tensor.api")  # Before torch 2.5.
    return getattr(module, "DTensor", None)


def is_dtensor(value: Any) -> bool:
    dtensor = dtensor_class()
    return dtensor is not None and isinstance(value, dtensor)


def local(value: Any) -> Tensor:
    """A DTensor's shard on this rank. Anything else is returned as it is."""
    shard: Any = getattr(value, "_local_tensor", value)
    if type(shard) is not Tensor and hasattr(shard, "trigger_wait"):
        shard.trigger_wait()  # It stands for the result of a collective that may still be running.
        shard = shard.elem
    result: Tensor = shard
    return result


def shard_if_placed(value: Any, spec: Spec) -> Tensor | None:
    """The shard of a DTensor that is spread as `spec` says, and None for anything else."""
    own = getattr(value, "_spec", None)
    if own is spec or (
        own is not None
        and own.placements == spec.placements
        and (own.mesh is spec.mesh or own.mesh == spec.mesh)
    ):
        return local(value)
    return None


def misfit(value: Any, param: Any) -> str | None:
    """Why no redistribution could bring `value` in line with `param`. Completes "it ..."."""
    if is_dtensor(value) != is_dtensor(param):
        return "is a DTensor" if is_dtensor(value) else "is not a DTensor"
    if is_dtensor(value) and value.device_mesh != param.device_mesh:
        return f"is on {value.device_mesh}, not on {param.device_mesh}"
    return None
