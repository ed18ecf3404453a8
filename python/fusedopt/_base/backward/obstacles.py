"""What stands in the way of the step inside backward, and what the user is told to do about it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ... import _callers
from ..._compat import require
from ..._engine import Group

TAKE_GRAD_DEVICE = 'save the same memory with grad_device="cpu" in place of step_in_backward'
SCALER = (
    "step_in_backward cannot serve a GradScaler, which has to see every gradient before it allows "
    f"an update. Train in bf16, which needs none, or {TAKE_GRAD_DEVICE}"
)
STEP_IN_A_HOOK = (
    "step() was called inside a backward pass, as from a hook of your own. With step_in_backward "
    "the optimizer has its own hooks, so remove yours and call step() after backward()"
)
GRADIENT_AGAIN = (
    "a parameter that step_in_backward has updated has a gradient again, so something else "
    "reduces or sets the gradients after backward, as DDP does. The backward pass has been applied "
    "without it. Shard the model with fully_shard, or pass step_in_backward=False"
)
LATE_OPTION = (
    "lr or another option was changed between backward() and step(), but step_in_backward had "
    "updated the weights by then, so the change acts one step late. Set it before backward()"
)
MISSED_A_PASS = (
    "parameters that joined the groups later kept all their gradients for one pass, since "
    "step_in_backward did not know of them; step() has updated them. Calling the optimizer's "
    "zero_grad() before that pass avoids it"
)
OUTBID = (
    "another optimizer has some of this one's parameters too. Only the newer of the two can have "
    "step_in_backward, and if it has, it uses up their gradients and the older never updates them"
)
UNPARKED = (
    'a newer optimizer has some of this one\'s parameters too, so its grad_device="cpu" no longer '
    "applies to them. Drop the newer one, or give it that option"
)
NOTHING_TO_CLIP = (
    "there are no gradients left to clip: step_in_backward has applied them as they were. Remove "
    f"the call, or {TAKE_GRAD_DEVICE}"
)
NOT_PARKED = (
    'grad_device="cpu" has no effect under {}, which keeps gradients of its own on the GPU. '
    "Training is not affected. To save that memory, shard the model with fully_shard"
)
COMPILED_AUTOGRAD = (
    "{} saves no memory under compiled autograd, which keeps every gradient until step(). "
    "Turn that off, and compile each block of the model"
)
COMPILED_WHOLE = (
    "torch.compile has put most of the model into one graph, whose gradients all exist at once, "
    "so {} saves little memory. Compile each block instead: block.compile()"
)


def check_options(groups: Sequence[Group]) -> None:
    if not any(group.get("step_in_backward") for group in groups):
        return
    require((2, 1), "step_in_backward")
    if any(group.get("max_grad_norm") not in (None, 0, math.inf) for group in groups):
        raise ValueError(
            "step_in_backward cannot clip by max_grad_norm, which needs every gradient before the "
            "first update. Pass max_grad_norm=None, or inf to skip gradients that are not finite. "
            f"Or keep it, and {TAKE_GRAD_DEVICE}"
        )
    if any(group.get("amp_scaling") for group in groups):
        raise ValueError(SCALER)
    if any(group.get("capturable") for group in groups):
        raise ValueError("step_in_backward cannot be captured in a CUDA graph; drop one of the two")


def check_trainer() -> None:
    if setting := _callers.setting_to_stop_clipping():
        raise RuntimeError(
            f"step_in_backward leaves no gradients for the Trainer to clip. Set {setting}, "
            f"or {TAKE_GRAD_DEVICE}."
        )
