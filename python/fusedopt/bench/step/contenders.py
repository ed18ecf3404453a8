"""fusedopt and its peers, each behind the same few lines."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from . import moments
from .steps import EMA_DECAY, HYPERPARAMETERS, STEPS, Step

Params = list[Any]  # Tensors, or groups of them.


@dataclass(frozen=True)
class Contender:
    name: str
    package: str
    build: Callable[[Params, Step], Optimizer]
    steps: dict[str, tuple[str, ...]]  # What it offers, by type of device.
    scratch_bytes: int = 0  # Per parameter, at the most.
    clips_itself: bool = True
    corrects_moments: bool = True  # DeepSpeed's LAMB corrects the step size instead.
    read_moments: moments.Reader = moments.read_moments

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def step_function(self, optimizer: Optimizer, step: Step) -> Callable[[], object]:
        """Returns what a training loop would call once the gradients are there."""
        max_grad_norm = step.max_grad_norm
        if self.clips_itself or max_grad_norm is None:
            return optimizer.step
        params = [param for group in optimizer.param_groups for param in group["params"]]

        def clip_and_step() -> None:
            torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
            optimizer.step()

        return clip_and_step


def _construct(module: str, name: str, params: Params, step: Step, **options: object) -> Optimizer:
    kind = getattr(importlib.import_module(module), name)
    optimizer: Optimizer = kind(params, **HYPERPARAMETERS[step.rule], **options)
    return optimizer


def _fusedopt(params: Params, step: Step) -> Optimizer:
    options = {"max_grad_norm": step.max_grad_norm, **step.storage}
    return _construct("fusedopt", step.rule, params, step, **options)


def _torch(params: Params, step: Step) -> Optimizer:
    return _construct("torch.optim", step.rule, params, step)


def _torch_fused(params: Params, step: Step) -> Optimizer:
    optimizer = _construct("torch.optim", step.rule, params, step, fused=True)
    if step.averages:
        _average_after_each_step(optimizer)
    return optimizer


def _average_after_each_step(optimizer: Optimizer) -> None:
    """With the function that AveragedModel calls, and none of that class's own work."""
    move = importlib.import_module("torch.optim.swa_utils").get_ema_multi_avg_fn(EMA_DECAY)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    averages = [param.detach().clone() for param in params]

    def hook(*_: object) -> None:
        move(averages, params, None)
        if "ema" not in optimizer.state[params[0]]:  # For the check.
            for param, average in zip(params, averages):
                optimizer.state[param]["ema"] = average

    optimizer.register_step_post_hook(hook)


def _deepspeed(params: Params, step: Step) -> Optimizer:
    if step.lamb:
        return _construct("deepspeed.ops.lamb", "FusedLamb", params, step)
    first = params[0]["params"][0] if isinstance(params[0], dict) else params[0]
    if first.is_cuda:
        return _construct("deepspeed.ops.adam", "FusedAdam", params, step)
    return _construct(
        "deepspeed.ops.adam", "DeepSpeedCPUAdam", params, step, fp32_optimizer_states=False
    )


def _apex(params: Params, step: Step) -> Optimizer:
    if step.lamb:
        limit = step.max_grad_norm
        return _construct("apex.optimizers", "FusedLAMB", params, step, max_grad_norm=limit)
    return _construct("apex.optimizers", "FusedAdam", params, step)


def _bitsandbytes(params: Params, step: Step) -> Optimizer:
    """It has neither master weights nor stochastic rounding, but moves the bytes of the latter."""
    return _construct("bitsandbytes.optim", f"{step.rule}8bit", params, step)


def _flashoptim(params: Params, step: Step) -> Optimizer:
    bits = step.storage.get("master_bits", 32) if step.master_weights else None
    return _construct("flashoptim", "FlashAdamW", params, step, master_weight_bits=bits)


def _torchao(params: Params, step: Step) -> Optimizer:
    return _construct("torchao.optim", "AdamW8bit", params, step, bf16_stochastic_round=True)


def _everywhere(*steps: str) -> dict[str, tuple[str, ...]]:
    return {"cpu": steps, "cuda": steps}


FUSEDOPT = Contender("fusedopt", "fusedopt", _fusedopt, _everywhere(*STEPS))

PEERS = {
    peer.name: peer
    for peer in [
        Contender("torch", "torch", _torch, _everywhere("adamw", "adagrad"), scratch_bytes=8),
        Contender(
            "torch-fused",
            "torch",
            _torch_fused,
            _everywhere("adamw", "adamw-clip", "adamw-bf16", "sgd", "adamw-ema"),
            clips_itself=False,
        ),
        Contender(
            "deepspeed",
            "deepspeed",
            _deepspeed,
            {"cpu": ("adamw", "adamw-bf16"), "cuda": ("adamw", "adamw-bf16", "lamb-noclip")},
            corrects_moments=False,
        ),
        Contender("apex", "apex", _apex, {"cpu": (), "cuda": ("adamw", "lamb")}),
        Contender(
            "bitsandbytes",
            "bitsandbytes",
            _bitsandbytes,
            _everywhere("adamw-int8-stochastic", "lion-int8", "sgd-int8", "adagrad-int8"),
            read_moments=moments.read_bitsandbytes,
        ),
        Contender(
            "flashoptim",
            "flashoptim",
            _flashoptim,
            {"cpu": (), "cuda": ("adamw-int8-master24", "adamw-int8-master")},
            read_moments=moments.read_flashoptim,
        ),
        Contender(
            "torchao",
            "torchao",
            _torchao,
            _everywhere("adamw-int8-stochastic"),
            read_moments=moments.read_torchao,
        ),
    ]
}
