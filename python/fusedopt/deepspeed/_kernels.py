"""DeepSpeed's update rules, and one multi-tensor step of fusedopt's that applies them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._engine import (
    Columns,
    Group,
    Outcome,
    Rule,
    Scalar,
    Settings,
    Storage,
    Update,
    cause_of,
    describe,
    rules,
)

ADAM, LAMB = rules.ADAM, rules.LAMB

# DeepSpeed counts steps itself, in Python.
_PLAIN = Storage(ADAM.moments, count_key=None)


def adam_settings(group: Group, step: Any, decoupled: object) -> Settings:
    corrects = float(bool(group["bias_correction"]))
    return _settings(ADAM, group, step, correct_moments=corrects, decoupled=float(bool(decoupled)))


def lamb_settings(group: Group, step: Any, eps_mode: int) -> Settings:
    return _settings(
        LAMB,
        group,
        step,
        correct_moments=0.0,
        correct_rate=float(bool(group["bias_correction"])),
        min_ratio=float(group["min_coeff"]),
        max_ratio=float(group["max_coeff"]),
        eps_inside_sqrt=float(eps_mode == 0),
    )


def _settings(rule: Rule, group: Group, step: Any, **numbers: Any) -> Settings:
    beta1, beta2 = group["betas"]
    shared = {"eps": group["eps"], "weight_decay": group["weight_decay"]}
    return rule.settings(_PLAIN, count=float(step), beta1=beta1, beta2=beta2, **shared, **numbers)


def writing(columns: Mapping[str, object], settings: Settings) -> Settings:
    """The settings that also write the 16-bit copies, if the columns have any."""
    if "mirror" not in columns:
        return settings
    return settings._replace(storage=settings.storage._replace(weight_keys=("mirror",)))


def divisor_for(factor: float) -> float:
    """cpu_adam multiplies gradients by its scale, and fusedopt's kernels divide."""
    return 1.0 / factor if factor else float("inf")


def is_16_bit_copy(tensor: Tensor) -> bool:
    """fused_lamb takes an empty or a float32 tensor to mean that no copy is wanted."""
    return tensor.element_size() == 2 and tensor.numel() > 0


def run(update: Update, grad_scale: Scalar = 1.0) -> Outcome | None:
    """Returns None, with nothing written, if the kernels cannot take a tensor as it is.

    DeepSpeed's ops bump no version counter, so scripts may step between forward and backward.
    """
    if update.refusals:
        return None
    update.plan(grad_scale)
    return update.run()


def update(
    rule: Rule,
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
        attempt = Update(rule, [lr], [writing(columns, settings)], columns=given)
        if (outcome := run(attempt, grad_scale)) is not None:
            break
        for index, role, fault in attempt.refusals:
            param, tensor = params[index], columns[role][index]
            if role == "param" or (role, index) in stand_ins or not _can_stand_in(param, tensor):
                cause = cause_of(role, fault)
                raise RuntimeError(
                    f"fusedopt cannot update a parameter ({describe(param)}): {cause}."
                )
            stand_ins[role, index] = tensor.detach()
            like_param = torch.empty_like(param, dtype=tensor.dtype)
            columns[role][index] = like_param.copy_(tensor.detach().reshape(param.shape))
    for (role, index), tensor in stand_ins.items():
        if role != "grad":
            tensor.data.copy_(columns[role][index].reshape(tensor.shape))
    return outcome


def _can_stand_in(param: Tensor, tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and (tensor.numel(), tensor.device) == (param.numel(), param.device)
    )
