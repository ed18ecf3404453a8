"""Shortcuts for the `step` methods of DeepSpeed's classes, whose loops cost more than the kernels.

Each takes the ordinary step in one batch and returns True. Given anything else, such as a first
step, an unusual argument or a bad tensor, it changes nothing and returns False. DeepSpeed's own
method then runs, and calls the op. So DeepSpeed alone creates state and words its own errors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine import Group, Scalar, Settings
from ._batches import CountedBatch, columns_of, step_groups, step_on_host
from ._ops.adagrad import CpuAdagradOp
from ._ops.adam import CpuAdamOp, FusedAdamOp, adam_settings, divisor_for
from ._ops.lamb import FusedLambOp, is_16_bit_copy, lamb_settings
from ._ops.lion import CpuLionOp, FusedLionOp
from ._signals import signals_deferred

Shortcut = Callable[..., bool]


def own_step(kind: Any) -> Any:
    """The method without the wrapper that torch adds when the first instance is made."""
    return kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step


def make_loops_whole(kind: Any) -> None:
    """For DeepSpeed's own loops over the op, whatever their text. Call it before `add_shortcut`."""
    _replace_step(kind, signals_deferred()(own_step(kind)))
    for name in ("step_subgroup", "rollback_subgroup"):
        if hasattr(kind, name):
            setattr(kind, name, signals_deferred()(getattr(kind, name)))


def add_shortcut(kind: Any, shortcut: Shortcut) -> None:
    long_way = own_step(kind)

    @functools.wraps(long_way)
    def step(self: Any, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # What follows the closure differs between releases, so only names can be trusted.
        if args or not shortcut(self, **kwargs):
            long_way(self, None, *args, **kwargs)
        return loss

    _replace_step(kind, step)


def _replace_step(kind: Any, step: Callable[..., Any]) -> None:
    had_instances = own_step(kind) is not kind.step
    kind.step = step
    if had_instances and hasattr(kind, "profile_hook_step"):  # Which runs their step hooks.
        kind.step = kind.profile_hook_step(step)
        kind.step.hooked = True


def fused_adam(optimizer: Any, **unusual: object) -> bool:
    def settings(group: Group, count: float) -> Settings:
        return adam_settings(count, *_adam_numbers(group), optimizer.adam_w_mode)

    is_ours = isinstance(getattr(optimizer.multi_tensor_adam, "__self__", None), FusedAdamOp)
    return is_ours and not unusual and step_groups(optimizer, settings)


def fused_lion(optimizer: Any, **unusual: object) -> bool:
    op = getattr(optimizer.multi_tensor_lion, "__self__", None)
    if unusual or not isinstance(op, FusedLionOp):
        return False
    return step_groups(
        optimizer, lambda group, _: op.settings(group["betas"], group["weight_decay"])
    )


def cpu_adam(optimizer: Any, grad_scale: float = 1.0, **unusual: object) -> bool:
    op = optimizer.ds_opt_adam
    if any(value is not None for value in unusual.values()) or not isinstance(op, CpuAdamOp):
        return False
    return step_on_host(
        optimizer,
        lambda group, count: op.settings(optimizer.opt_id, count, *_adam_numbers(group)),
        divisor_for(grad_scale),
    )


def cpu_lion(optimizer: Any, **unusual: object) -> bool:
    op = optimizer.ds_opt_lion
    if unusual or not isinstance(op, CpuLionOp):
        return False
    return step_on_host(
        optimizer, lambda group, _: op.settings(group["betas"], group["weight_decay"])
    )


def cpu_adagrad(optimizer: Any, **unusual: object) -> bool:
    op = optimizer.ds_opt_adagrad
    if unusual or not isinstance(op, CpuAdagradOp):
        return False
    return step_on_host(
        optimizer, lambda group, _: op.settings(group["eps"], group["weight_decay"])
    )


def fused_lamb(
    optimizer: Any,
    grads: object = None,
    output_params: object = None,
    scale: Scalar = 1.0,
    grad_norms: object = None,
) -> bool:
    def settings(group: Group, count: float) -> Settings:
        bounds = group["min_coeff"], group["max_coeff"]
        return lamb_settings(count, *_adam_numbers(group), bounds, optimizer.eps_mode)

    optimizer.lamb_coeffs = []
    groups = optimizer.param_groups
    if grad_norms is not None or not isinstance(optimizer.fused_lamb_cuda, FusedLambOp):
        return False
    batch = CountedBatch(optimizer.state, settings)
    for number, group in enumerate(groups):
        if grads is None and output_params is None:
            columns = columns_of(group)
        else:
            columns = {"param": list(group["params"]), "grad": _share_of(grads, groups, number)}
            if output_params is not None:
                columns["mirror"] = _share_of(output_params, groups, number)
            complete = all(len(column) == len(group["params"]) for column in columns.values())
            if not complete or not all(map(is_16_bit_copy, columns.get("mirror", []))):
                return False
        if group["max_grad_norm"] > 0 or not batch.add(group, columns):
            return False
    outcome = batch.run(scale)
    if outcome is not None and outcome.trust_ratios is not None:
        # Its rows read like DeepSpeed's list of one-element tensors, which would be slow to make.
        optimizer.lamb_coeffs = outcome.trust_ratios.unsqueeze(1)
    return outcome is not None


def _adam_numbers(group: Group) -> tuple[Any, Any, Any, Any]:
    return group["betas"], group["eps"], group["weight_decay"], group["bias_correction"]


def _share_of(argument: object, groups: list[Group], number: int) -> list[Tensor]:
    """A group's tensors in an argument that has a list per group, or is the only group's list."""
    if type(argument) is not list or not argument:
        return []
    lists = argument if type(argument[0]) is list else [argument]
    if len(lists) != len(groups) or type(lists[number]) is not list:
        return []
    return [tensor for tensor in lists[number] if tensor is not None]
