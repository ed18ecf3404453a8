"""What a group's options may be. table.py lists them all."""

from .cache import SettingsCache
from .choices import check_choice, check_together
from .table import OPTIONS, TENSOR_OPTIONS, Carried, check_values, checked, options_among
from .values import dtype_name, make_plain, plain

__all__ = [
    "OPTIONS",
    "TENSOR_OPTIONS",
    "Carried",
    "SettingsCache",
    "check_choice",
    "check_together",
    "check_values",
    "checked",
    "dtype_name",
    "make_plain",
    "options_among",
    "plain",
]
