"""Pinned memory for state on the host, and the window on the GPU through which it is streamed."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

from .backend import admit, current_backend

_ALIGNMENT = 256
# The largest holds what the link moves during one layer of a large model's backward pass.
_SMALLEST_WINDOW, _LARGEST_WINDOW = 512 << 10, 384 << 20
_WINDOWS_IN_A_STATE = 8


class _PinnedPages(mmap.mmap):
    """torch's pinned allocator would round the size up to a power of two."""

    unpin: Callable[[], None] | None = None
    # If these were unmapped, CUDA would take the next memory at their addresses for pinned.
    _stuck: ClassVar[list[_PinnedPages]] = []

    def __del__(self) -> None:
        try:
            if self.unpin:
                self.unpin()
        except RuntimeError:  # As in a capture, in a forked child or at exit.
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
        raise RuntimeError(
            f'state_device="cpu" could not pin {total / 1e9:.3g} GB more of host memory ({error}). '
            "Nothing was changed."
        ) from None
    pages.unpin = partial(current_backend().unpin, gpu, address)
    return [
        torch.frombuffer(pages, dtype=model.dtype, count=model.numel(), offset=start).as_strided(
            model.shape, model.stride()
        )
        for model, start in zip(models, starts)
    ]


class Window:
    """One on each GPU, made when it is first needed."""

    def __init__(self) -> None:
        self.state_bytes = 0  # Its size follows this.
        self._links: dict[int, tuple[Any, Tensor]] = {}

    def link_for(self, gpu: int) -> Any:
        size = max(_SMALLEST_WINDOW, min(self.state_bytes // _WINDOWS_IN_A_STATE, _LARGEST_WINDOW))
        if gpu not in self._links or self._links[gpu][1].numel() < size // 2:
            self.drain()
            memory = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", gpu))
            # Earlier kernels may still be using that memory, and the link's streams would not wait.
            torch.cuda.current_stream(gpu).synchronize()
            self._links[gpu] = current_backend().HostLink(gpu, memory.data_ptr(), size), memory
        return self._links[gpu][0]

    def drain(self) -> None:
        """Waits until the state on the host is up to date."""
        for link, _ in self._links.values():
            link.drain()

    def __del__(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.drain()
