"""Host memory that direct I/O can use as it is: aligned to pages, and locked where allowed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import mmap
import os

from torch import Tensor

from ..._compat import tensor_over
from .._lacking import NamesWhatItLacks

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mlock.argtypes = _libc.munlock.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

# By address. DeepSpeed tells the GPU's driver of a block, so each stays mapped until it is freed.
_blocks: dict[int, Tensor] = {}


def aligned_like(example: Tensor, count: int) -> Tensor:
    """Of that dtype. It has at least one element, so that it has an address."""
    pages = mmap.mmap(-1, max(count, 1) * example.element_size(), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may be built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return tensor_over(pages, example.dtype)


def bytes_in(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class PinHandle(NamesWhatItLacks):
    """DeepSpeed's `pin_handle`. All handles share their blocks."""

    name = "pin_memory"

    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: Tensor) -> Tensor:
        if num_elem < 0:
            raise ValueError(f"a tensor cannot have {num_elem} elements")
        size = num_elem * example_tensor.element_size()
        try:
            block = aligned_like(example_tensor, num_elem)
        except OSError as error:  # DeepSpeed goes on without the buffer after a RuntimeError.
            raise RuntimeError(f"fusedopt could not take {size} bytes: {error.strerror}") from None
        if _libc.mlock(block.data_ptr(), bytes_in(block)):
            _warn_of_unlocked_memory(os.strerror(ctypes.get_errno()))
        _blocks[block.data_ptr()] = block
        # Not a view: DeepSpeed frees the block when this tensor and the views of it are gone.
        return block[:num_elem].data

    def free_cpu_locked_tensor(self, locked_tensor: Tensor) -> bool:
        return self.free_cpu_locked_tensor_by_ptr(locked_tensor.data_ptr())

    def free_cpu_locked_tensor_by_ptr(self, address: int) -> bool:
        """The memory itself goes with the last tensor that uses it."""
        block = _blocks.pop(address, None)
        if block is not None:
            _libc.munlock(address, bytes_in(block))
        return block is not None

    def is_pinned(self, buffer: Tensor) -> bool:
        if buffer.device.type != "cpu":
            return False
        start = buffer.data_ptr()
        end = start + bytes_in(buffer)
        blocks = _blocks.copy().items()  # A finalizer may free one at any time.
        is_ours = any(at <= start and end <= at + bytes_in(block) for at, block in blocks)
        return is_ours or buffer.is_pinned()


@functools.cache
def _warn_of_unlocked_memory(cause: str) -> None:
    logging.getLogger("fusedopt").warning(
        "fusedopt: DeepSpeed's buffers cannot be locked in memory (%s). They work all the same, "
        "but the system may swap them out. `ulimit -l` sets the limit.",
        cause,
    )
