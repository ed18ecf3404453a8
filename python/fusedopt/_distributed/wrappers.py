"""Notices wrappers that show the optimizer only pieces of the model, or will cut its state up.

Such pieces look like plain tensors, and nothing says which ranks hold the rest.
"""

from __future__ import annotations

import sys
from collections.abc import Container, Sequence
from types import FrameType

from .._engine import Group, has_other_ranks, refused
from .collectives import is_distributed

_CHECKPOINT = "torch.distributed.checkpoint.state_dict"
_FSDP1 = "torch.distributed.fsdp"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_DEEPSPEED_PARTITIONERS = (
    "deepspeed.runtime.zero.stage_1_and_2",
    "deepspeed.runtime.zero.stage3",
    "deepspeed.runtime.bf16_optimizer",
)


def check_norms_are_whole(groups: Sequence[Group], clips: bool, layerwise: bool) -> None:
    if not is_distributed():
        return
    if _FSDP1 in sys.modules:
        _check_fsdp1(groups, layerwise)
    if "deepspeed" in sys.modules and _caller_from(_DEEPSPEED_PARTITIONERS):
        raise RuntimeError(
            "fusedopt cannot run LAMB or clip under DeepSpeed's ZeRO or bf16 optimizer, which show "
            "it flat partitions. Use AdamW with max_grad_norm=None, and set gradient_clipping in "
            "DeepSpeed's configuration. Nothing was changed."
        )
    zero = _caller_from([_ZERO]) if clips and _ZERO in sys.modules else None
    if zero and zero.f_locals["self"].world_size > 1:
        raise RuntimeError(
            "fusedopt cannot clip under ZeroRedundancyOptimizer, which shows it only this rank's "
            "parameters. Pass max_grad_norm=None, and call torch.nn.utils.clip_grad_norm_ before "
            "the step. Nothing was changed."
        )


def is_saving_for_any_sharding() -> bool:
    """Whether torch.distributed.checkpoint is asking, which may load the result into shards."""
    return _CHECKPOINT in sys.modules and _caller_from([_CHECKPOINT]) is not None


def _check_fsdp1(groups: Sequence[Group], layerwise: bool) -> None:
    params = [param for group in groups for param in group["params"]]
    for index in [i for i, param in enumerate(params) if hasattr(param, "_fsdp_flattened")]:
        split = has_other_ranks()
        if layerwise and (split or hasattr(params[index], "_is_flat_param")):
            raise refused(
                groups,
                index,
                "FullyShardedDataParallel has flattened it, and LAMB needs the norm of each "
                "original tensor; shard the model with fully_shard instead",
            )
        if split:
            raise refused(
                groups,
                index,
                "FullyShardedDataParallel hides its other shards from max_grad_norm; pass "
                "max_grad_norm=None and call the model's clip_grad_norm_, or use fully_shard",
            )


def _caller_from(modules: Container[str]) -> FrameType | None:
    """Some wrappers leave no mark on the optimizer or its parameters, only on the call stack."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "") not in modules:
        frame = frame.f_back
    return frame
