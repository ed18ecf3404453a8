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


def _with_8_bit_moments(**options: Any) -> Recipe:
    optimizer = partial(fusedopt.AdamW, state_dtype="int8", **options)
    return Recipe(optimizer, torch.bfloat16, tolerance=0.05)


BASELINE = "torch"

RECIPES = {
    BASELINE: Recipe(partial(torch.optim.AdamW, fused=True), clips_itself=False),
    "adamw": Recipe(fusedopt.AdamW, tolerance=0.03),
    # LAMB's rate is the share of its own norm by which a tensor moves in a step.
    "lamb": Recipe(fusedopt.LAMB, lr=1e-2),
    "bf16": Recipe(fusedopt.AdamW, torch.bfloat16, tolerance=0.05),
    "bf16-nearest": Recipe(partial(fusedopt.AdamW, stochastic_rounding=False), torch.bfloat16),
    "bf16-master": Recipe(
        partial(fusedopt.AdamW, master_weights=True), torch.bfloat16, tolerance=0.05
    ),
    "bf16-stochastic": Recipe(
        partial(fusedopt.AdamW, stochastic_rounding=True), torch.bfloat16, tolerance=0.05
    ),
    "int8-master": _with_8_bit_moments(master_weights=True),
    "int8-master24": _with_8_bit_moments(master_weights=True, master_bits=24),
    "int8-stochastic": _with_8_bit_moments(stochastic_rounding=True),
}
