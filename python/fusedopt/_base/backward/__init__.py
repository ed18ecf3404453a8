"""The step inside the backward pass."""

from .driver import InBackward
from .hooks import Hooks
from .obstacles import SCALER, check_options

__all__ = ["SCALER", "Hooks", "InBackward", "check_options"]
