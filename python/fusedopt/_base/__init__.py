"""What every optimizer class shares: options, state, checkpoints and the step itself."""

from . import floor  # noqa: F401 (First, since the others may not import on an older torch.)
from .groups import strays_in
from .optimizer import FusedOptimizer, Params
from .options import OPTIONS, checked, options_among
from .state import codes, has_host_state
from .step import Accepted, Stages, state_columns

__all__ = [
    "OPTIONS",
    "Accepted",
    "FusedOptimizer",
    "Params",
    "Stages",
    "checked",
    "codes",
    "has_host_state",
    "options_among",
    "state_columns",
    "strays_in",
]
