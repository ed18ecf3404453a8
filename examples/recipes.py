"""The ways to train that train_gpt.py compares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

import fusedopt


@dataclass(frozen=True)
class Recipe:
    optimizer: Callable[..., Optimizer]
    dtype: torch.dtype = torch.float32
    lr: float | None = None  # None: the one that suits AdamW on the model.
    clips_itself: bool = True
    tolerance: float | None = None  # How far its loss may stray from the baseline's.
    takes_the_model: bool = False  # In the place of groups.


def _with_8_bit_moments(**options: Any) -> Recipe:
    optimizer = partial(fusedopt.AdamW, state_dtype="int8", **options)
    return Recipe(optimizer, torch.bfloat16, tolerance=0.05)


def _muon(kind: Callable[..., Optimizer], model: torch.nn.Module, **options: Any) -> Optimizer:
    """Its steps are scaled to AdamW's, so that one rate serves both."""
    betas, groups = options.pop("betas"), []
    for group in fusedopt.muon_groups(model):
        extra = {} if group.get("use_muon", True) else {"betas": betas}
        for decay in 0.1, 0.0:
            if params := [p for p in group["params"] if (p.dim() > 1) == bool(decay)]:
                groups.append({**group, **extra, "params": params, "weight_decay": decay})
    return kind(groups, adjust_lr_fn="match_rms_adamw", **options)


class TorchMuon(Optimizer):
    """torch's takes only matrices, so an AdamW of torch's steps beside it."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, adjust_lr_fn: str) -> None:
        super().__init__(groups, {"lr": lr})
        matrices = [group for group in self.param_groups if group.get("use_muon", True)]
        others = [group for group in self.param_groups if not group.get("use_muon", True)]
        self.parts: list[Optimizer] = [torch.optim.Muon(matrices, adjust_lr_fn=adjust_lr_fn)]
        self.parts += [torch.optim.AdamW(others)] if others else []

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


BASELINE = "torch"

RECIPES = {
    BASELINE: Recipe(partial(torch.optim.AdamW, fused=True), clips_itself=False),
    "adamw": Recipe(fusedopt.AdamW, tolerance=0.03),
    # LAMB's rate is the share of its own norm by which a tensor moves in a step.
    "lamb": Recipe(fusedopt.LAMB, lr=1e-2),
    "muon": Recipe(partial(_muon, fusedopt.Muon), takes_the_model=True),
    "torch-muon": Recipe(partial(_muon, TorchMuon), clips_itself=False, takes_the_model=True),
    "bf16": Recipe(fusedopt.AdamW, torch.bfloat16, tolerance=0.05),
    "bf16-nearest": Recipe(partial(fusedopt.AdamW, stochastic_rounding=False), torch.bfloat16),
    "bf16-master": Recipe(
        partial(fusedopt.AdamW, master_weights=True), torch.bfloat16, tolerance=0.05
    ),
    "int8-master": _with_8_bit_moments(master_weights=True),
    "int8-master24": _with_8_bit_moments(master_weights=True, master_bits=24),
    "int8-stochastic": _with_8_bit_moments(stochastic_rounding=True),
}
