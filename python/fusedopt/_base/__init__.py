"""What every optimizer class shares: options, state, checkpoints and the step itself."""

from .optimizer import FusedOptimizer, Params
from .options import OPTIONS, options_among

__all__ = ["OPTIONS", "FusedOptimizer", "Params", "options_among"]
