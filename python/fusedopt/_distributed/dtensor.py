"""Looks inside DTensors without importing them, which takes a second."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._compat import cut_like, dtensor_class, dtensor_like, fsdp2_modules

Mesh = Any  # A DeviceMesh.
Spec = Any  # A DTensor's `_spec`: its mesh and its placements.


def is_dtensor(value: Any) -> bool:
    dtensor = dtensor_class()
    return dtensor is not None and isinstance(value, dtensor)


def is_elsewhere(value: Any) -> bool:
    """Whether it is a DTensor whose mesh this rank is not in."""
    return is_dtensor(value) and value.device_mesh.get_coordinate() is None


def local(value: Any) -> Tensor:
    """A DTensor's shard on this rank. Anything else is returned as it is."""
    shard: Any = getattr(value, "_local_tensor", value)
    if type(shard) is not Tensor and hasattr(shard, "trigger_wait"):
        shard.trigger_wait()  # It stands for the result of a collective that may still be running.
        shard = shard.elem
    result: Tensor = shard
    return result


def shard_if_placed(value: Any, spec: Spec) -> Tensor | None:
    """The shard of a DTensor that is spread as `spec` says, and None for anything else.

    Without a spec it is the other way round: anything but a DTensor is its own shard.
    """
    own = getattr(value, "_spec", None)
    if own is spec or (
        own is not None
        and spec is not None
        and own.placements == spec.placements
        and (own.mesh is spec.mesh or own.mesh == spec.mesh)
    ):
        return local(value)
    return None


def placed_like(param: Tensor, shard: Tensor) -> Tensor:
    """If `param` is a DTensor, one that is spread like it and has this shard here."""
    placed: Tensor = dtensor_like(param, shard) if is_dtensor(param) else shard
    return placed


def shard_like(param: Any, value: Any) -> Tensor:
    """The part of `value` that goes with this rank's part of `param`. It must not be a misfit."""
    if is_dtensor(param) and value.placements != param.placements:
        value = value.redistribute(placements=param.placements)
    return local(value)


def own_share(param: Tensor, value: Tensor) -> Tensor:
    """Like `shard_like`, but `value` may also be the whole tensor, the same on every rank."""
    if is_dtensor(param) and not is_dtensor(value):
        value = cut_like(param, value.detach())
    return shard_like(param, value)


def gathered(param: Any, shard: Tensor) -> Tensor:
    """On the host: the whole of a tensor that is spread like this DTensor, and has this shard."""
    carried = shard.to(param.device_mesh.device_type).contiguous()  # NCCL cannot reach the host.
    return local(dtensor_like(param, carried).full_tensor()).cpu()


def drop_gathered(params: Iterable[Any]) -> None:
    """Before a write to shards. FSDP2 keeps some weights gathered from one forward to the next."""
    if not (params := list(filter(is_dtensor, params))):
        return
    for module in fsdp2_modules():
        module.reshard()
    if any(local(param).is_cpu and param.device_mesh.device_type == "cuda" for param in params):
        torch.cuda.synchronize()  # Under CPUOffloadPolicy the GPU may still be fetching them.


def misfit(value: Any, param: Any) -> str | None:
    """Why no redistribution could bring `value` in line with `param`. Completes "it ..."."""
    if is_dtensor(value) != is_dtensor(param):
        return "is a DTensor" if is_dtensor(value) else "is not a DTensor"
    if is_dtensor(value) and value.device_mesh != param.device_mesh:
        return f"is on {value.device_mesh}, not on {param.device_mesh}"
    return None
