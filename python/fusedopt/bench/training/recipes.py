"""The ways to run an optimizer, fusedopt's and its peers'."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn

import fusedopt

LR = 2e-5


@dataclass(frozen=True)
class Recipe:
    name: str
    package: str
    # Returns the optimizer, or None, and whether the loop must call it.
    attach: Callable[[nn.Module], tuple[Any, bool]]
    gpu_bytes: float  # Per parameter, at the least. Like the next, it only decides what to skip.
    host_bytes: float = 0
    needs_gpu: bool = False


def _bare(model: nn.Module) -> tuple[Any, bool]:
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    return None, False


def _fusedopt(model: nn.Module, **options: Any) -> tuple[Any, bool]:
    return fusedopt.AdamW(model.parameters(), lr=LR, **options), True


def _torch_fused(model: nn.Module) -> tuple[Any, bool]:
    return import_module("torch.optim").AdamW(model.parameters(), lr=LR, fused=True), True


def _bitsandbytes(model: nn.Module) -> tuple[Any, bool]:
    return import_module("bitsandbytes.optim").AdamW8bit(model.parameters(), lr=LR), True


def _flashoptim(model: nn.Module) -> tuple[Any, bool]:
    flashoptim = import_module("flashoptim")
    optimizer = flashoptim.FlashAdamW(model.parameters(), lr=LR)
    flashoptim.enable_gradient_release(model, optimizer)
    return optimizer, False


def _torchao(model: nn.Module) -> tuple[Any, bool]:
    offload = import_module("torchao.optim").CPUOffloadOptimizer
    return offload(model.parameters(), offload_gradients=True, lr=LR), True


# The bytes of state per parameter, and the options.
_STATES: dict[str, tuple[float, dict[str, Any]]] = {
    "master": (10, {"master_weights": True}),
    "int8-master": (4.06, {"state_dtype": "int8", "master_weights": True}),
    "int8-master24": (3.06, {"state_dtype": "int8", "master_weights": True, "master_bits": 24}),
    "int8-stochastic": (2.06, {"state_dtype": "int8", "stochastic_rounding": True}),
}


def _ours(state: str, in_backward: bool, on_host: bool) -> Recipe:
    state_bytes, options = _STATES[state]
    name, gpu_bytes, host_bytes = state, 4 + state_bytes, 0.0
    if in_backward:
        name, gpu_bytes = f"{name}+backward", gpu_bytes - 2
        options = {**options, "step_in_backward": True}
    if on_host:
        name, gpu_bytes, host_bytes = f"{name}+host", gpu_bytes - state_bytes, state_bytes
        options = {**options, "state_device": "cpu"}
    return Recipe(name, "fusedopt", partial(_fusedopt, **options), gpu_bytes, host_bytes)


def _by_name(*recipes: Recipe) -> dict[str, Recipe]:
    return {recipe.name: recipe for recipe in recipes}


BARE = Recipe("bare", "torch", _bare, 2)
_BOTH = (False, True)
RECIPES = _by_name(
    *(_ours(state, backward, host) for state in _STATES for host in _BOTH for backward in _BOTH)
)
PEERS = _by_name(
    Recipe("torch-fused", "torch", _torch_fused, 8),
    Recipe("bitsandbytes", "bitsandbytes", _bitsandbytes, 6),
    Recipe("flashoptim+backward", "flashoptim", _flashoptim, 5.1, needs_gpu=True),
    Recipe("torchao+host", "torchao", _torchao, 2, host_bytes=8, needs_gpu=True),
)
