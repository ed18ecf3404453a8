"""Keeps Accelerate and Lightning from moving state that belongs on the host to the GPU.

Accelerate's `prepare` and Lightning's resume move every tensor of an optimizer's state, which ends
a run that only fits with offload. An optimizer cannot opt out, so the two functions are wrapped
once one has state_device="cpu". It places its own state, and other optimizers go through unchanged.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

# Each of these has the function under its own name.
_LIGHTNING = (
    "lightning.fabric.utilities.optimizer",
    "lightning.pytorch.strategies.strategy",
    "lightning_fabric.utilities.optimizer",
    "pytorch_lightning.strategies.strategy",
)
_wrappers: set[Function] = set()


def has_host_state(optimizer: Any) -> bool:
    groups = getattr(optimizer, "param_groups", ())
    return any(group.get("state_device") and "fusedopt_format" in group for group in groups)


def restrain_movers() -> None:
    """Those that have been imported."""
    accelerated = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    if accelerated:
        _wrap(accelerated, "__init__", _without_placement)
    for module in _LIGHTNING:
        _wrap(sys.modules.get(module), "_optimizer_to_device", _only_to_the_host)


def _wrap(owner: object, name: str, wrapping: Callable[[Function], Function]) -> None:
    original = getattr(owner, name, None)
    if original is not None and original not in _wrappers:
        wrapper = functools.wraps(original)(wrapping(original))
        _wrappers.add(wrapper)
        setattr(owner, name, wrapper)


def _without_placement(init: Function) -> Function:
    def wrapper(self: Any, optimizer: Any, device_placement: Any = True, *a: Any, **k: Any) -> None:
        init(self, optimizer, device_placement and not has_host_state(optimizer), *a, **k)

    return wrapper


def _only_to_the_host(move: Function) -> Function:
    def wrapper(optimizer: Any, device: Any) -> None:
        # When training ends, Lightning clears the GPU this way.
        if not has_host_state(optimizer) or torch.device(device).type == "cpu":
            move(optimizer, device)

    return wrapper
