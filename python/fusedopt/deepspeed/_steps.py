"""Shortcuts for the `step` methods of DeepSpeed's classes, whose loops cost more than the kernels.

Each takes the ordinary step in one batch and returns True. Given anything else, such as a first
step, an unusual argument or a bad tensor, it changes nothing and returns False. DeepSpeed's own
method then runs, and calls the op. So DeepSpeed alone creates state and words its own errors.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine import Columns, Entry, Group, Outcome, Rule, Scalar, Settings, State, Update
from ._kernels import (
    ADAM,
    LAMB,
    adam_settings,
    divisor_for,
    is_16_bit_copy,
    lamb_settings,
    run,
    writing,
)
from ._ops import CpuAdamOp, FusedAdamOp, FusedLambOp

Shortcut = Callable[..., bool]

_FUSED_ADAM_DTYPES = ({torch.float32}, {torch.bfloat16}, {torch.float16})


def own_step(kind: Any) -> Any:
    """The method without the wrapper that torch adds when the first instance is made."""
    return kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step


def add_shortcut(kind: Any, shortcut: Shortcut) -> None:
    long_way = own_step(kind)

    @functools.wraps(long_way)
    def step(self: Any, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not shortcut(self, *args, **kwargs):
            long_way(self, None, *args, **kwargs)
        return loss

    had_instances = long_way is not kind.step
    kind.step = step
    if had_instances:
        kind.step = kind.profile_hook_step(step)
        kind.step.hooked = True


def fused_adam(optimizer: Any, *unusual: object, **unusual_named: object) -> bool:
    op = getattr(optimizer.multi_tensor_adam, "__self__", None)
    if unusual or unusual_named or not isinstance(op, FusedAdamOp):
        return False
    rates, settings, lists, counters = [], [], [], []
    for group in optimizer.param_groups:
        if group["params"] and "step" not in group:
            return False
        if not (params := _with_gradients(group)):
            continue
        # DeepSpeed keeps a group's count with its last parameter, and advances it once per dtype.
        counter = optimizer.state.get(params[-1])
        if not counter or {param.dtype for param in params} not in _FUSED_ADAM_DTYPES:
            return False
        rates.append(group["lr"])
        settings.append(adam_settings(group, counter["step"] + 1, optimizer.adam_w_mode))
        lists.append(params)
        counters.append(counter)
    if run(Update(ADAM, rates, settings, lists, optimizer.state)) is None:
        return False
    _advance(counters)
    return True


def cpu_adam(optimizer: Any, grad_scale: float = 1.0, bf16_copy: object = None) -> bool:
    op = optimizer.ds_opt_adam
    if bf16_copy is not None or not isinstance(op, CpuAdamOp):
        return False
    batch = _CountedBatch(ADAM)
    for group in optimizer.param_groups:
        columns = _columns_of(group)
        on_cpu = all(param.is_cpu for param in columns["param"])
        settings_at = functools.partial(op.settings, optimizer.opt_id, group)
        if not on_cpu or not batch.add(group["lr"], columns, optimizer.state, settings_at):
            return False
    if batch.run(divisor_for(grad_scale)) is None:
        return False
    _advance(batch.entries)
    return True


def fused_lamb(
    optimizer: Any,
    grads: object = None,
    output_params: object = None,
    scale: Scalar = 1.0,
    grad_norms: object = None,
) -> bool:
    optimizer.lamb_coeffs = []
    groups = optimizer.param_groups
    if grad_norms is not None or not isinstance(optimizer.fused_lamb_cuda, FusedLambOp):
        return False
    batch = _CountedBatch(LAMB)
    for number, group in enumerate(groups):
        if grads is None and output_params is None:
            columns = _columns_of(group)
        else:
            columns = {"param": list(group["params"]), "grad": _share_of(grads, groups, number)}
            if output_params is not None:
                columns["mirror"] = _share_of(output_params, groups, number)
            complete = all(len(column) == len(group["params"]) for column in columns.values())
            if not complete or not all(map(is_16_bit_copy, columns.get("mirror", []))):
                return False
        settings_at = functools.partial(lamb_settings, group, eps_mode=optimizer.eps_mode)
        if group["max_grad_norm"] > 0 or not batch.add(
            group["lr"], columns, optimizer.state, settings_at
        ):
            return False
    outcome = batch.run(scale)
    if outcome is None or outcome.trust_ratios is None:
        return False
    _advance(batch.entries)
    # Its rows read like DeepSpeed's list of one-element tensors, which would be slow to make.
    optimizer.lamb_coeffs = outcome.trust_ratios.unsqueeze(1)
    return True


class _CountedBatch:
    """For the classes that keep a step count with every parameter."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._rates: list[Scalar] = []
        self._settings: list[Settings] = []
        self._columns: list[Columns] = []
        self.entries: list[Entry] = []

    def add(
        self,
        lr: Scalar,
        columns: dict[str, list[Any]],
        state: State,
        settings_at: Callable[[float], Settings],
    ) -> bool:
        """Returns False if a parameter has no state yet, or is listed twice."""
        entries: list[Any] = list(map(state.get, columns["param"]))
        if not all(entries) or len(set(map(id, entries))) < len(entries):
            return False
        for role in ("exp_avg", "exp_avg_sq"):
            columns[role] = [entry[role] for entry in entries]

        places_by_count = defaultdict(list)
        for place, entry in enumerate(entries):
            places_by_count[float(entry["step"])].append(place)
        for count, places in places_by_count.items():
            share = columns
            if len(places) < len(entries):
                share = {role: [column[i] for i in places] for role, column in columns.items()}
            indices = [len(self.entries) + i for i in places]
            self._columns.append(Columns(len(self._rates), indices, share))
            self._rates.append(lr)
            self._settings.append(writing(share, settings_at(count + 1)))
        self.entries += entries
        return True

    def run(self, grad_scale: Scalar) -> Outcome | None:
        update = Update(self._rule, self._rates, self._settings, columns=self._columns)
        return run(update, grad_scale)


def _with_gradients(group: Group) -> list[Tensor]:
    return [param for param in group["params"] if param.grad is not None]


def _columns_of(group: Group) -> dict[str, list[Any]]:
    params = _with_gradients(group)
    return {"param": params, "grad": [param.grad for param in params]}


def _share_of(argument: object, groups: list[Group], number: int) -> list[Tensor]:
    """A group's tensors in an argument that has a list per group, or is the only group's list."""
    if type(argument) is not list or not argument:
        return []
    lists = argument if type(argument[0]) is list else [argument]
    if len(lists) != len(groups) or type(lists[number]) is not list:
        return []
    return [tensor for tensor in lists[number] if tensor is not None]


def _advance(entries: list[Entry]) -> None:
    for entry in entries:
        entry["step"] += 1
