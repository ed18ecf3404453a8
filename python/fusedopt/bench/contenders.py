"""fusedopt and its peers, each behind the same few lines."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.optim.optimizer import Optimizer

from .steps import BETAS, EPS, LR, STEPS, WEIGHT_DECAY, Step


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


def _construct(module: str, name: str, params: list[torch.Tensor], **options: object) -> Optimizer:
    kind = getattr(importlib.import_module(module), name)
    optimizer: Optimizer = kind(
        params, lr=LR, betas=BETAS, eps=EPS, weight_decay=WEIGHT_DECAY, **options
    )
    return optimizer


def _fusedopt(params: list[torch.Tensor], step: Step) -> Optimizer:
    options = {"max_grad_norm": step.max_grad_norm, "master_weights": step.master_weights}
    return _construct("fusedopt", "LAMB" if step.lamb else "AdamW", params, **options)


def _torch(params: list[torch.Tensor], step: Step) -> Optimizer:
    return _construct("torch.optim", "AdamW", params)


def _torch_fused(params: list[torch.Tensor], step: Step) -> Optimizer:
    return _construct("torch.optim", "AdamW", params, fused=True)


def _deepspeed(params: list[torch.Tensor], step: Step) -> Optimizer:
    if step.lamb:
        return _construct("deepspeed.ops.lamb", "FusedLamb", params)
    if params[0].is_cuda:
        return _construct("deepspeed.ops.adam", "FusedAdam", params)
    return _construct("deepspeed.ops.adam", "DeepSpeedCPUAdam", params, fp32_optimizer_states=False)


def _apex(params: list[torch.Tensor], step: Step) -> Optimizer:
    if step.lamb:
        return _construct("apex.optimizers", "FusedLAMB", params, max_grad_norm=step.max_grad_norm)
    return _construct("apex.optimizers", "FusedAdam", params)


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
