"""Shards, collectives, and the wrappers that stand between a model and its optimizer."""

from .collectives import Span, is_distributed
from .dtensor import (
    drop_gathered,
    gathered,
    is_dtensor,
    is_elsewhere,
    misfit,
    own_share,
    placed_like,
    shard_like,
)
from .inner import inner, is_wrapper
from .pieces import check_norms_are_whole, is_fsdp1s
from .sharding import Shards
from .unwrapping import Unwrapped

__all__ = [
    "Shards",
    "Span",
    "Unwrapped",
    "check_norms_are_whole",
    "drop_gathered",
    "gathered",
    "inner",
    "is_distributed",
    "is_dtensor",
    "is_elsewhere",
    "is_fsdp1s",
    "is_wrapper",
    "misfit",
    "own_share",
    "placed_like",
    "shard_like",
]
