"""The few questions that only the call stack can answer. No other module looks at it.

Each of these callers changes what is right for an optimizer to do, and leaves no mark on it, on
its parameters or on any module. Only the calling thread's own frames are read.
"""

from __future__ import annotations

import sys
from typing import Any

_CHECKPOINT = "torch.distributed.checkpoint"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_DEEPSPEED_PARTITIONERS = (
    "deepspeed.runtime.zero.stage_1_and_2",
    "deepspeed.runtime.zero.stage3",
    "deepspeed.runtime.bf16_optimizer",
)
_TRAINER = "transformers.trainer"
_LIGHTNING = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


def is_distributed_checkpoint() -> bool:
    """It loads into the keys and dtypes that it gets, and may gather or reshard any tensor.

    The form that survives this takes up to three times the bytes, so nobody else gets it.
    """
    homes = ("state_dict", "state_dict_loader", "state_dict_saver")
    return bool(_locals_in(*(f"{_CHECKPOINT}.{home}" for home in homes)))


def wants_every_key() -> bool:
    """Its get_state_dict looks up each key of the live state. Its load() takes only tensors."""
    return bool(_locals_in(f"{_CHECKPOINT}.state_dict"))


def is_deepspeed_partitioner() -> bool:
    """It swaps flat pieces of the model into the groups, and those look like whole tensors."""
    return bool(_locals_in(*_DEEPSPEED_PARTITIONERS))


def is_zero_redundancy_on_several_ranks() -> bool:
    """It makes an optimizer from this rank's share of the parameters."""
    return bool(getattr(_locals_in(_ZERO).get("self"), "world_size", 1) > 1)


def setting_to_stop_clipping() -> str | None:
    """If a trainer that clips is calling. It finds the gradients by itself, or finds none."""
    arguments = getattr(_locals_in(_TRAINER).get("self"), "args", None)
    if (getattr(arguments, "max_grad_norm", None) or 0) > 0:
        return "TrainingArguments(max_grad_norm=0)"
    if (getattr(_locals_in(*_LIGHTNING).get("self"), "gradient_clip_val", None) or 0) > 0:
        return "gradient_clip_val=None"
    return None


def _locals_in(*modules: str) -> dict[str, Any]:
    """Those of the nearest caller from one of these modules, if there is one."""
    frame = None if sys.modules.keys().isdisjoint(modules) else sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame.f_locals if frame else {}
