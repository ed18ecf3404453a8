"""Notices wrappers that show the optimizer only pieces of the model.

Such pieces look like plain tensors, and nothing says which ranks hold the rest.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from torch import Tensor

from .. import _callers
from .._engine import Group, has_other_ranks, refused
from .collectives import is_distributed


def is_fsdp1s(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened")


def check_norms_are_whole(groups: Sequence[Group], clips: bool, layerwise: bool) -> None:
    if not is_distributed():
        return
    if "torch.distributed.fsdp" in sys.modules:
        _check_fsdp1(groups, layerwise)
    if _callers.is_deepspeed_partitioner():
        raise RuntimeError(
            "fusedopt cannot run LAMB or Muon, or clip, under DeepSpeed's ZeRO or bf16 optimizer, "
            "which show it flat partitions. Use AdamW with max_grad_norm=None, and set "
            "gradient_clipping in DeepSpeed's configuration. Nothing was changed."
        )
    if clips and _callers.is_zero_redundancy_on_several_ranks():
        raise RuntimeError(
            "fusedopt cannot clip under ZeroRedundancyOptimizer, which shows it only this rank's "
            "parameters. Pass max_grad_norm=None, and call torch.nn.utils.clip_grad_norm_ before "
            "the step. Nothing was changed."
        )


def _check_fsdp1(groups: Sequence[Group], layerwise: bool) -> None:
    params = [param for group in groups for param in group["params"]]
    for index in [i for i, param in enumerate(params) if is_fsdp1s(param)]:
        split = has_other_ranks()
        if layerwise and (split or hasattr(params[index], "_is_flat_param")):
            raise refused(
                groups,
                index,
                "FullyShardedDataParallel has flattened it, and LAMB and Muon need each original "
                "tensor whole; shard the model with fully_shard instead",
            )
        if split:
            raise refused(
                groups,
                index,
                "FullyShardedDataParallel hides its other shards from max_grad_norm; pass "
                "max_grad_norm=None and call the model's clip_grad_norm_, or use fully_shard",
            )
