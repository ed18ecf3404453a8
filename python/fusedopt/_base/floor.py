"""Refuses to import on a torch where only the DeepSpeed hook is served."""

import torch

from .._compat import RELEASE

if RELEASE < (1, 13):
    raise ImportError(
        f"fusedopt's optimizer classes need torch 1.13 or later, and this is {torch.__version__}. "
        "On this torch fusedopt can still serve DeepSpeed's optimizers: "
        "run `python -m fusedopt.deepspeed enable`."
    )
