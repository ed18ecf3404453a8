"""Shards, collectives, and the wrappers that stand between a model and its optimizer."""

from .collectives import Span, is_distributed
from .dtensor import is_dtensor, is_elsewhere, misfit, placed_like, shard_like
from .inner import inner, is_wrapper
from .pieces import check_norms_are_whole, is_fsdp1s
from .sharding import Shards
from .unwrapping import Unwrapped

__all__ = [
    "Shards",
    "Span",
    "Unwrapped",
    "check_norms_are_whole",
    "inner",
    "is_distributed",
    "is_dtensor",
    "is_elsewhere",
    "is_fsdp1s",
    "is_wrapper",
    "misfit",
    "placed_like",
    "shard_like",
]
