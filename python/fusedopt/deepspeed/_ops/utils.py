"""The op that the engine and ZeRO build up to 0.9.4, and the checkpoint writer from 0.17.1."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .base import Op


class UtilsOp(Op):
    name = "utils"

    def flatten(self, tensors: Sequence[Tensor], /) -> Tensor:
        flat: Tensor = _flatten_dense_tensors(tensors)
        return flat

    def unflatten(self, flat: Tensor, tensors: Sequence[Tensor], /) -> list[Tensor]:
        return list(_unflatten_dense_tensors(flat, tensors))

    def cast_to_byte_tensor(self, src_tensor: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
        if isinstance(src_tensor, Tensor):
            return _as_bytes(src_tensor)
        return [_as_bytes(tensor) for tensor in src_tensor]


def _as_bytes(tensor: Tensor) -> Tensor:
    """The memory as it lies, whatever the strides."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
