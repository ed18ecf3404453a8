"""Refuses options that make no sense together. Each has passed its own check by now."""

from __future__ import annotations

import warnings

from ..._compat import require
from ..._engine import Group


def check_together(options: Group) -> None:
    """What no update could run with."""
    for name in "state_device", "grad_device":
        if options.get(name) and options.get("capturable"):
            raise ValueError(f"{name} cannot be captured in a CUDA graph; drop one of the two")
    if options.get("grad_device"):
        require((2, 1), "grad_device")


def check_choice(options: Group) -> None:
    """What would run, but cannot be what was meant. A checkpoint is not held to this."""
    state_dtype = options.get("state_dtype")
    if state_dtype == "float16":
        warnings.warn(
            "in float16 the second moment of a gradient below 0.005 mostly rounds to zero, and the "
            "updates then grow without bound; state_dtype=torch.bfloat16 has the same size",
            stacklevel=2,
        )
    has_24_bits = options.get("master_bits") == 24
    if has_24_bits and not options.get("master_weights"):
        raise ValueError("master_bits=24 is the size of master weights; set master_weights=True")
    both = options.get("stochastic_rounding") and options.get("master_weights")
    if both and state_dtype not in ("bfloat16", "float16") and not has_24_bits:
        raise ValueError(
            "stochastic_rounding has nothing to round: master_weights keeps the weights exact. "
            "Drop one of them, or set state_dtype=torch.bfloat16 to round the moments"
        )
