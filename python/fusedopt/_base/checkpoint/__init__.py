"""Converts between an optimizer's state and checkpoints. docs/formats.md has the formats."""

from .export import export, without_strays
from .groups import FORMAT_KEY, merged_groups
from .names import in_order_of
from .pickles import marked, upgraded
from .restore import Restored
from .structure import check_structure
from .templates import Templates

__all__ = [
    "FORMAT_KEY",
    "Restored",
    "Templates",
    "check_structure",
    "export",
    "in_order_of",
    "marked",
    "merged_groups",
    "upgraded",
    "without_strays",
]
