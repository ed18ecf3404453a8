"""Shards, collectives, and the wrappers that stand between a model and its optimizer."""

from .collectives import is_distributed
from .dtensor import is_dtensor, is_elsewhere, misfit, placed_like, shard_like
from .inner import inner
from .unwrapping import Unwrapped
from .wrappers import check_norms_are_whole, is_saving_for_any_sharding

__all__ = [
    "Unwrapped",
    "check_norms_are_whole",
    "inner",
    "is_distributed",
    "is_dtensor",
    "is_elsewhere",
    "is_saving_for_any_sharding",
    "misfit",
    "placed_like",
    "shard_like",
]
