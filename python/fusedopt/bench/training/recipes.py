"""The ways to run an optimizer, fusedopt's and its peers'."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch.distributed as dist
from torch import nn

import fusedopt

from .loops import EngineLoop, Loop, Schedule, UsualLoop
from .trainer import TrainerLoop

LR = 2e-5


@dataclass(frozen=True)
class Recipe:
    name: str
    package: str
    attach: Callable[[nn.Module, Schedule], Loop]
    gpu_bytes: float  # Per parameter, at the least. Like the next, it only decides what to skip.
    host_bytes: float = 0
    needs_gpu: bool = False
    can_accumulate: bool = True
    can_clip: bool = True
    needs_trainer: bool = False


def _bare(model: nn.Module, _: Schedule) -> Loop:
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    return Loop(model)


def _fusedopt(model: nn.Module, schedule: Schedule, **options: Any) -> Loop:
    options.update(lr=LR, max_grad_norm=schedule.max_grad_norm)
    return UsualLoop(model, fusedopt.AdamW(model.parameters(), **options))


def _torch_fused(model: nn.Module, schedule: Schedule) -> Loop:
    optimizer = import_module("torch.optim").AdamW(model.parameters(), lr=LR, fused=True)
    return UsualLoop(model, optimizer, schedule.max_grad_norm)


def _bitsandbytes(model: nn.Module, schedule: Schedule) -> Loop:
    optimizer = import_module("bitsandbytes.optim").AdamW8bit(model.parameters(), lr=LR)
    return UsualLoop(model, optimizer, schedule.max_grad_norm)


def _flashoptim(model: nn.Module, _: Schedule) -> Loop:
    flashoptim = import_module("flashoptim")
    optimizer = flashoptim.FlashAdamW(model.parameters(), lr=LR)
    flashoptim.enable_gradient_release(model, optimizer)
    return Loop(model, optimizer)


def _torchao(model: nn.Module, _: Schedule) -> Loop:
    offload = import_module("torchao.optim").CPUOffloadOptimizer
    return UsualLoop(model, offload(model.parameters(), offload_gradients=True, lr=LR))


def _deepspeed(model: nn.Module, schedule: Schedule) -> Loop:
    """ZeRO-2 with offload. The hook serves its CPU Adam, which then needs no compiler."""
    fusedopt.deepspeed.enable()
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        store = vars(dist)["HashStore"]()  # It needs no network.
        dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": schedule.passes,
        "gradient_clipping": schedule.max_grad_norm or 0.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": LR}},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    engine, *_ = import_module("deepspeed").initialize(model=model, config=config)
    return EngineLoop(engine)


# The bytes of state per parameter, and the options.
_STATES: dict[str, tuple[float, dict[str, Any]]] = {
    "master": (10, {"master_weights": True}),
    "int8-master": (4.06, {"state_dtype": "int8", "master_weights": True}),
    "int8-master24": (3.06, {"state_dtype": "int8", "master_weights": True, "master_bits": 24}),
    "int8-stochastic": (2.06, {"state_dtype": "int8", "stochastic_rounding": True}),
}


def _ours(state: str, in_backward: bool, on_host: bool, parks: bool) -> Recipe:
    state_bytes, options = _STATES[state]
    name = state + "+backward" * in_backward + "+host" * on_host + "+grads" * parks
    options = {
        **options,
        "step_in_backward": in_backward,
        "state_device": "cpu" if on_host else None,
        "grad_device": "cpu" if parks else None,
    }
    gpu_bytes = 2 + 2 * (not (in_backward or parks)) + state_bytes * (not on_host)
    host_bytes = state_bytes * on_host + 2 * parks
    attach = partial(_fusedopt, **options)
    return Recipe(name, "fusedopt", attach, gpu_bytes, host_bytes, can_clip=not in_backward)


def _by_name(*recipes: Recipe) -> dict[str, Recipe]:
    return {recipe.name: recipe for recipe in recipes}


BARE = Recipe("bare", "torch", _bare, 2)
_BOTH = (False, True)
RECIPES = _by_name(
    *(
        _ours(state, backward, host, parks)
        for state in _STATES
        for parks in _BOTH
        for host in _BOTH
        for backward in _BOTH
        if state == "int8-master24" or not parks
    ),
    replace(
        _ours("int8-master24", in_backward=False, on_host=True, parks=True),
        name="int8-master24+host+grads+trainer",
        attach=partial(TrainerLoop, optim="fusedopt_adamw_offload", lr=LR),
        needs_trainer=True,
    ),
)
_ONE_PASS: dict[str, Any] = {"needs_gpu": True, "can_accumulate": False, "can_clip": False}
PEERS = _by_name(
    Recipe("torch-fused", "torch", _torch_fused, 8),
    Recipe("bitsandbytes", "bitsandbytes", _bitsandbytes, 6),
    Recipe("flashoptim+backward", "flashoptim", _flashoptim, 5.1, **_ONE_PASS),
    Recipe("torchao+host", "torchao", _torchao, 2, host_bytes=8, **_ONE_PASS),
    # Last, since its engine leaves a process group and pinned memory behind.
    Recipe("deepspeed+host", "deepspeed", _deepspeed, 2, host_bytes=18, needs_gpu=True),
)
