"""Lets users read and write what an optimizer keeps, whatever its format and wherever it lies."""

from .averages import ema_params, ema_weights
from .entries import get_state, set_state
from .keeper import all_members
from .weights import float32_state_dict, load_float32_state_dict

__all__ = [
    "all_members",
    "ema_params",
    "ema_weights",
    "float32_state_dict",
    "get_state",
    "load_float32_state_dict",
    "set_state",
]
