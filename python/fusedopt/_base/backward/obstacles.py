"""Refuses what needs all of the gradients before any update."""

from __future__ import annotations

import gc
import sys
from collections.abc import Container, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from ..._compat import require
from ..._distributed import is_distributed
from ..._engine import Group

SCALER = (
    "step_in_backward cannot serve a GradScaler, which has to see every gradient before it allows "
    "an update. Train in bf16, which needs none, or pass step_in_backward=False"
)
_REDUCERS = {
    ("torch.nn.parallel.distributed", "DistributedDataParallel"),
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine"),
}
_LIGHTNING = ("gradient_clip_val",), "gradient_clip_val=None"
_CLIPPING_TRAINERS = {
    "transformers.trainer": (("args", "max_grad_norm"), "TrainingArguments(max_grad_norm=0)"),
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
}


def check_options(groups: Sequence[Group]) -> None:
    if not any(group.get("step_in_backward") for group in groups):
        return
    require((2, 1), "step_in_backward")
    if any(group.get("max_grad_norm") for group in groups):
        raise ValueError(
            "step_in_backward cannot clip by max_grad_norm, which needs every gradient before the "
            "first update. Pass max_grad_norm=None, or keep it and save memory with "
            'state_dtype="int8" and state_device="cpu" alone'
        )
    if any(group.get("amp_scaling") for group in groups):
        raise ValueError(SCALER)
    if any(group.get("capturable") for group in groups):
        raise ValueError("step_in_backward cannot be captured in a CUDA graph; drop one of the two")


def check_surroundings(param_ids: Container[int]) -> None:
    """From autograd's thread, before the first update.

    Neither a scaler nor a wrapper leaves a mark on the optimizer or its parameters until it is too
    late, so this looks for them among the process's objects. That is too slow for every step.
    """
    for home in _REDUCERS if is_distributed() else ():
        for wrapper in _instances_of(*home):
            if any(id(param) in param_ids for param in wrapper.parameters()):
                raise RuntimeError(
                    f"step_in_backward would update each rank before {home[1]} has reduced the "
                    "gradients. Shard the model with fully_shard, or pass step_in_backward=False. "
                    "Nothing was changed."
                )
    for frame in _frames():
        _check_trainer(frame)
    if _loss_is_a_product() and _has_active_scaler():
        gc.collect()  # That one may be garbage of an earlier run.
        if _has_active_scaler():
            raise RuntimeError(f"{SCALER}. Nothing was changed.")


def _check_trainer(frame: FrameType) -> None:
    """A framework that is running this backward pass would go on to clip nothing."""
    module = frame.f_globals.get("__name__", "")
    if module in _CLIPPING_TRAINERS:
        path, setting = _CLIPPING_TRAINERS[module]
        limit: Any = frame.f_locals.get("self")
        for name in path:
            limit = getattr(limit, name, None)
        if limit and limit > 0:
            raise RuntimeError(
                f"step_in_backward leaves no gradients for the Trainer to clip. Set {setting}, "
                "or pass step_in_backward=False. Nothing was changed."
            )


def _has_active_scaler() -> bool:
    homes = ("torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler")
    scalers = (each for home in homes for each in _instances_of(home, "GradScaler"))
    return any(scaler.is_enabled() and scaler._scale is not None for scaler in scalers)


def _loss_is_a_product() -> bool:
    """As a scaled one is. A scaler that serves another model is then no obstacle."""
    for frame in _frames():
        if frame.f_code is torch.autograd.backward.__code__:
            roots = frame.f_locals["tensors"]
            if any(_has_late_factor(getattr(root, "grad_fn", None)) for root in roots):
                return True
    return False


def _has_late_factor(node: Any, depth: int = 4) -> bool:
    """Scaled losses may still be added up, or divided by the number of passes."""
    operation = node.name().partition("Backward")[0] if node is not None and depth else None
    if operation in ("Div", "Add", "Sum", "Mean"):
        return any(_has_late_factor(each, depth - 1) for each, _ in node.next_functions)
    return operation == "Mul"


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            yield frame
            frame = frame.f_back


def _instances_of(module: str, name: str) -> list[Any]:
    kinds = [kind] if (kind := getattr(sys.modules.get(module), name, None)) else []
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []
