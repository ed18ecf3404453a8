"""Converts between an optimizer's state and checkpoints. docs/checkpoints.md has the formats."""

from .export import export
from .groups import FORMAT_KEY, check_groups, merged_groups
from .restore import restored_state

__all__ = ["FORMAT_KEY", "check_groups", "export", "merged_groups", "restored_state"]
