"""Host memory that direct I/O can use as it is: aligned to pages, and locked where allowed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import mmap
import os

import torch
from torch import Tensor

from .._lacking import NamesWhatItLacks

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mlock.argtypes = _libc.munlock.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

# By address. DeepSpeed tells the GPU's driver of a block, so each stays mapped until it is freed.
_blocks: dict[int, Tensor] = {}


def aligned_bytes(count: int) -> Tensor:
    pages = mmap.mmap(-1, max(count, 1), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may be built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class PinHandle(NamesWhatItLacks):
    """DeepSpeed's `pin_handle`. All handles share their blocks."""

    name = "pin_memory"

    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: Tensor) -> Tensor:
        if num_elem < 0:
            raise ValueError(f"a tensor cannot have {num_elem} elements")
        size = num_elem * example_tensor.element_size()
        try:
            block = aligned_bytes(size)
        except OSError as error:  # DeepSpeed goes on without the buffer after a RuntimeError.
            raise RuntimeError(f"fusedopt could not take {size} bytes: {error.strerror}") from None
        if _libc.mlock(block.data_ptr(), len(block)):
            _warn_of_unlocked_memory(os.strerror(ctypes.get_errno()))
        _blocks[block.data_ptr()] = block
        # Not a view: DeepSpeed frees the block when this tensor and the views of it are gone.
        return block[:size].view(example_tensor.dtype).data

    def free_cpu_locked_tensor(self, locked_tensor: Tensor) -> bool:
        return self.free_cpu_locked_tensor_by_ptr(locked_tensor.data_ptr())

    def free_cpu_locked_tensor_by_ptr(self, address: int) -> bool:
        """The memory itself goes with the last tensor that uses it."""
        block = _blocks.pop(address, None)
        if block is not None:
            _libc.munlock(address, len(block))
        return block is not None

    def is_pinned(self, buffer: Tensor) -> bool:
        if buffer.device.type != "cpu":
            return False
        start = buffer.data_ptr()
        end = start + buffer.numel() * buffer.element_size()
        blocks = _blocks.copy().items()  # A finalizer may free one at any time.
        return any(at <= start and end <= at + len(b) for at, b in blocks) or buffer.is_pinned()


@functools.cache
def _warn_of_unlocked_memory(cause: str) -> None:
    logging.getLogger("fusedopt").warning(
        "fusedopt: DeepSpeed's buffers cannot be locked in memory (%s). They work all the same, "
        "but the system may swap them out. `ulimit -l` sets the limit.",
        cause,
    )
