"""The work between Muon's matrix products, as calls to make later.

Each takes contiguous batches that start on 16 bytes, and that the caller keeps alive. On a GPU,
torch's kernels for this work run at half the speed of memory or less, so fp16 has ours.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat import stream_address
from .backend import admit, current_backend


def normalizing(
    out: Tensor, source: Tensor, norms: Tensor, least_norm: float, new_norm: float
) -> list[partial[Any]]:
    """Scales each float32 matrix from its norm to `new_norm`. It may overwrite `norms`."""
    if out.size(1) * out.size(2) % 4 == 0 and (native := _native(out)):
        addresses = source.data_ptr(), norms.data_ptr()
        return [partial(native.normalize, *addresses, least_norm, new_norm)]
    return [
        partial(norms.clamp_, min=least_norm),
        partial(norms.div_, new_norm),
        partial(torch.div, source, norms.view(-1, 1, 1), out=out),
    ]


def reflecting(squares: Tensor, band: int, copy: Tensor | None = None) -> list[partial[Any]]:
    """Completes symmetric matrices, of which each `band` of rows is known from the diagonal on.

    `copy` receives at least that known part.
    """
    side = squares.size(1)
    if band < side and side % 8 == 0 and band % 64 == 0 and (native := _native(squares)):
        return [partial(native.reflect, band, 0 if copy is None else copy.data_ptr())]
    calls = [
        partial(squares[:, end:, end - band : end].copy_, squares[:, end - band : end, end:].mT)
        for end in range(band, side, band)
    ]
    return calls if copy is None else [*calls, partial(copy.copy_, squares)]


def _native(batch: Tensor) -> Any:
    if not batch.is_cuda or batch.dtype != torch.float16:
        return None
    admit([gpu := batch.get_device()])  # A rank may own a matrix of which it has no gradient.
    return current_backend().Matrices(gpu, stream_address(gpu), batch.data_ptr(), *batch.shape)
