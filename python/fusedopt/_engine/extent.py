"""Where a dense tensor's elements lie."""

from __future__ import annotations

import torch
from torch import Tensor

from .._compat import STORAGE_COUNTS_BYTES, STORAGE_METHOD, is_nested

NO_MEMORY = "has no memory; its storage has been freed or shrunk"


def span_of(tensor: Tensor) -> int:
    """The bytes from its first element to just past its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size()


def lacks_memory(tensor: Tensor) -> bool:
    """FSDP frees storage under its tensors, and torch's own operations then read past its end."""
    if tensor.layout != torch.strided or is_nested(tensor) or tensor.numel() == 0:
        return False
    end = int(tensor.storage_offset()) * tensor.element_size() + span_of(tensor)
    unit = 1 if STORAGE_COUNTS_BYTES else tensor.element_size()
    return bool(end > getattr(tensor, STORAGE_METHOD)().size() * unit)
