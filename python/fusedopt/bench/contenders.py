"""fusedopt and its peers, each behind the same few lines."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

import fusedopt

from .steps import BETAS, EPS, LR, STEPS, WEIGHT_DECAY, Step

_HYPERPARAMETERS: dict[str, Any] = {
    "lr": LR,
    "betas": BETAS,
    "eps": EPS,
    "weight_decay": WEIGHT_DECAY,
}


@dataclass(frozen=True)
class Contender:
    name: str
    package: str
    build: Callable[[list[torch.Tensor], Step], Optimizer]
    steps: dict[str, tuple[str, ...]]  # What it offers, by type of device.
    scratch_bytes: int = 0  # Per parameter, at the most.
    clips_itself: bool = True
    corrects_moments: bool = True  # DeepSpeed's LAMB corrects the step size instead.

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def step_function(self, optimizer: Optimizer, step: Step) -> Callable[[], object]:
        """Returns what a training loop would call once the gradients are there."""
        max_grad_norm = step.max_grad_norm
        if self.clips_itself or max_grad_norm is None:
            return optimizer.step
        params = optimizer.param_groups[0]["params"]

        def clip_and_step() -> None:
            torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
            optimizer.step()

        return clip_and_step


def _fusedopt(params: list[torch.Tensor], step: Step) -> Optimizer:
    optimizer: Optimizer = (fusedopt.LAMB if step.lamb else fusedopt.AdamW)(
        params,
        max_grad_norm=step.max_grad_norm,
        master_weights=step.master_weights,
        **_HYPERPARAMETERS,
    )
    return optimizer


def _torch(params: list[torch.Tensor], step: Step) -> Optimizer:
    return torch.optim.AdamW(params, **_HYPERPARAMETERS)


def _torch_fused(params: list[torch.Tensor], step: Step) -> Optimizer:
    return torch.optim.AdamW(params, fused=True, **_HYPERPARAMETERS)


def _deepspeed(params: list[torch.Tensor], step: Step) -> Optimizer:
    adam = importlib.import_module("deepspeed.ops.adam")
    optimizer: Optimizer
    if step.lamb:
        lamb = importlib.import_module("deepspeed.ops.lamb")
        optimizer = lamb.FusedLamb(params, **_HYPERPARAMETERS)
    elif params[0].is_cuda:
        optimizer = adam.FusedAdam(params, **_HYPERPARAMETERS)
    else:
        optimizer = adam.DeepSpeedCPUAdam(params, fp32_optimizer_states=False, **_HYPERPARAMETERS)
    return optimizer


def _apex(params: list[torch.Tensor], step: Step) -> Optimizer:
    apex = importlib.import_module("apex.optimizers")
    optimizer: Optimizer
    if step.lamb:
        optimizer = apex.FusedLAMB(params, max_grad_norm=step.max_grad_norm, **_HYPERPARAMETERS)
    else:
        optimizer = apex.FusedAdam(params, **_HYPERPARAMETERS)
    return optimizer


def _everywhere(*steps: str) -> dict[str, tuple[str, ...]]:
    return {"cpu": steps, "cuda": steps}


FUSEDOPT = Contender("fusedopt", "fusedopt", _fusedopt, _everywhere(*STEPS))

PEERS = {
    peer.name: peer
    for peer in [
        Contender("torch", "torch", _torch, _everywhere("adamw"), scratch_bytes=8),
        Contender(
            "torch-fused",
            "torch",
            _torch_fused,
            _everywhere("adamw", "adamw-clip", "adamw-bf16"),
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
    ]
}
