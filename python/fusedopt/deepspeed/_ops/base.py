"""What the ops have in common."""

from __future__ import annotations

from torch import Tensor

from .._lacking import NamesWhatItLacks


class Op(NamesWhatItLacks):
    def __init__(self, version: str) -> None:
        """An op whose arithmetic differs between releases goes by DeepSpeed's version."""


def host_decay(weight_decay: float | None) -> float:
    """The ops for the CPU apply a decay only if it is above zero."""
    return float(weight_decay) if weight_decay and weight_decay > 0 else 0.0


def check_copy(param: Tensor, copy: Tensor | None) -> None:
    if copy is not None and copy.numel() != param.numel():
        raise RuntimeError(
            f"fusedopt cannot update a parameter of {param.numel()} elements: "
            f"its 16-bit copy has {copy.numel()}."
        )


def write_copy(param: Tensor, copy: Tensor | None) -> None:
    """Up to 0.14.2 each op for the CPU can also write its result to fp16 weights on the GPU."""
    if copy is not None:  # Rounded first, so that half as many bytes cross to the GPU.
        copy.data.copy_(param.detach().to(copy.dtype).reshape(copy.shape))
