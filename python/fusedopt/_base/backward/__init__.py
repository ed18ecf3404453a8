"""The step inside the backward pass."""

from .driver import InBackward
from .obstacles import SCALER, check_options

__all__ = ["SCALER", "InBackward", "check_options"]
