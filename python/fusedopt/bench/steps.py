"""The kinds of step that are timed."""

from dataclasses import dataclass

import torch

LR = 1e-3
BETAS = (0.9, 0.999)
WEIGHT_DECAY = 0.1
# About the size of a clipped gradient. With a tiny eps Adam ignores the gradient's scale, and the
# check could hardly tell a clipped step from a plain one.
EPS = 1e-4


@dataclass(frozen=True)
class Step:
    name: str
    bytes_moved: int  # Per parameter, at the least.
    bytes_held: int  # Per parameter, with its gradient and state.
    dtype: torch.dtype = torch.float32
    lamb: bool = False
    max_grad_norm: float | None = None
    master_weights: bool = False


STEPS = {
    step.name: step
    for step in [
        Step("adamw", 28, 16),
        Step("adamw-clip", 32, 16, max_grad_norm=1.0),
        Step("adamw-bf16", 14, 8, torch.bfloat16),
        Step("adamw-master", 26, 14, torch.bfloat16, master_weights=True),
        Step("lamb", 44, 16, lamb=True, max_grad_norm=1.0),
        Step("lamb-noclip", 40, 16, lamb=True),
    ]
}
