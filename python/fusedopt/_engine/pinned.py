"""Host memory that a GPU can reach, of the exact size that is asked for."""

from __future__ import annotations

import contextlib
import mmap
import platform
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import ClassVar

import torch
from torch import Tensor

from .backend import admit, current_backend

_ALIGNMENT = 256
_WSL = (
    "WSL 2 caps pinned memory far below what the host has, so offload less, or train on Linux "
    "itself. "
)


class _PinnedPages(mmap.mmap):
    """torch's pinned allocator would round the size up to a power of two."""

    unpin: Callable[[], None] | None = None
    # If these were unmapped, CUDA would take the next memory at their addresses for pinned.
    _stuck: ClassVar[list[_PinnedPages]] = []

    def __del__(self) -> None:
        try:
            if self.unpin:
                self.unpin()
        except RuntimeError:  # As in a forked child or at exit.
            self._stuck.append(self)


def pinned_zeros(models: Sequence[Tensor], gpu: int) -> list[Tensor]:
    """Tensors with the shapes, strides and dtypes of dense ones, in pages of their own."""
    sizes = [-(-m.numel() * m.element_size() // _ALIGNMENT) * _ALIGNMENT for m in models]
    if not any(sizes):
        return [torch.zeros_like(model, device="cpu") for model in models]
    *starts, total = accumulate(sizes, initial=0)
    admit([gpu])
    try:
        pages = _PinnedPages(-1, total, flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_DONTFORK)  # Linux would copy pinned pages for every forked child.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # The GPU translates fewer addresses.
        address = torch.frombuffer(pages, dtype=torch.uint8).data_ptr()
        current_backend().pin(gpu, address, total)
    except (OSError, RuntimeError) as error:
        is_wsl = "microsoft" in platform.release().lower()
        raise RuntimeError(
            f"fusedopt could not pin {total / 1e9:.3g} GB more of host memory for offload "
            f"({error}). {_WSL * is_wsl}Nothing was changed."
        ) from None
    pages.unpin = partial(current_backend().unpin, gpu, address)
    return [
        torch.frombuffer(pages, dtype=model.dtype, count=model.numel(), offset=start).as_strided(
            model.shape, model.stride()
        )
        for model, start in zip(models, starts)
    ]


def address_on(gpu: int, pinned: Tensor) -> int:
    """By which that GPU's kernels reach it. Under WSL that is not the host's address."""
    address: int = current_backend().address_on(gpu, pinned.data_ptr())
    return address
