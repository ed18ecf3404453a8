"""Applies one of the engine's rules to the tensors that DeepSpeed hands an op."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._engine import (
    NO_MEMORY,
    Columns,
    Outcome,
    Scalar,
    Settings,
    Update,
    lacks_memory,
    refused_alone,
)
from ._signals import signals_deferred


def rate_of(lr: Any) -> Scalar:
    """DeepSpeed's ops take whatever converts to a float. A tensor needs no wait for the GPU."""
    return lr if isinstance(lr, Tensor) else float(lr)


def with_copies(columns: Mapping[str, object], settings: Settings) -> Settings:
    """The settings that also write the 16-bit copies, if the columns have any."""
    if "mirror" not in columns:
        return settings
    return settings._replace(scheme=settings.scheme._replace(weight_keys=("mirror",)))


def run(
    update: Update, grad_scale: Scalar = 1.0, then: Iterable[partial[Any]] = ()
) -> Outcome | None:
    """Returns None, with nothing written, if the kernels cannot take a tensor as it is.

    DeepSpeed's ops bump no version counter, so scripts may step between forward and backward.
    """
    if update.refusals:
        return None
    update.plan(grad_scale)
    return update.run(then=then)


def update(
    lr: Scalar,
    settings: Settings,
    columns: Mapping[str, list[Tensor]],
    grad_scale: Scalar = 1.0,
) -> Outcome:
    """Steps what an op was given. Like DeepSpeed's, it asks only for equal numbers of elements."""
    params = columns["param"]
    columns = {role: list(tensors) for role, tensors in columns.items()}
    given = [Columns(0, list(range(len(params))), columns)]
    stand_ins: dict[tuple[str, int], Tensor] = {}
    while True:
        attempt = Update([rate_of(lr)], [with_copies(columns, settings)], columns=given)
        if not attempt.refusals:
            break
        for index, role, fault in attempt.refusals:
            param, tensor = params[index], columns[role][index]
            if role == "param" or (role, index) in stand_ins or not _can_stand_in(param, tensor):
                raise refused_alone(param, role, fault, "update")
            check_can_be_copied(param, role, tensor, "update")
            stand_ins[role, index] = tensor.detach()
            like_param = torch.empty_like(param, dtype=tensor.dtype)
            columns[role][index] = like_param.copy_(tensor.detach().reshape(param.shape))
    attempt.plan(grad_scale)
    with signals_deferred() if stand_ins else nullcontext():
        outcome = attempt.run()
        for (role, index), tensor in stand_ins.items():
            if role != "grad":
                tensor.data.copy_(columns[role][index].reshape(tensor.shape))
    return outcome


def check_can_be_copied(param: Tensor, role: str, tensor: Tensor, action: str) -> None:
    """A copy hides these faults from the kernels' reader, and torch would meet them too late."""
    if lacks_memory(tensor):
        raise refused_alone(param, role, NO_MEMORY, action)
    is_expanded = any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride()))
    if is_expanded and role != "grad":
        raise refused_alone(param, role, "has elements that overlap in memory", action)


def _can_stand_in(param: Tensor, tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and (tensor.numel(), tensor.device) == (param.numel(), param.device)
    )
