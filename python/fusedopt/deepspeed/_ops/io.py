"""The ops behind offload to NVMe."""

from __future__ import annotations

from torch import Tensor

from .._io import AioHandle, PinHandle, copy_crc32, crc32
from .base import Op


class AsyncIoOp(Op):
    name = "async_io"
    aio_handle = AioHandle
    crc32, copy_crc32 = staticmethod(crc32), staticmethod(copy_crc32)

    def __init__(self, version: str) -> None:
        super().__init__(version)
        self._handle = AioHandle()  # One for all calls, so that none overtakes an interrupted one.

    def has_fast_crc32(self) -> bool:
        """Whether the two checksums run here. Ours do on every processor."""
        return True

    def aio_read(
        self,
        buffer: Tensor,
        filename: str,
        block_size: int,
        queue_depth: int,
        single_submit: bool,
        overlap_events: bool,
        validate: bool,
        /,
    ) -> int:
        return self._handle.read(buffer, filename, validate)

    def aio_write(
        self,
        buffer: Tensor,
        filename: str,
        block_size: int,
        queue_depth: int,
        single_submit: bool,
        overlap_events: bool,
        validate: bool,
        /,
    ) -> int:
        return self._handle.write(buffer, filename, validate)

    def deepspeed_memcpy(self, target: Tensor, source: Tensor, /) -> int:
        target.data.copy_(source.detach().reshape(target.shape))
        return 0


class PinMemoryOp(Op):
    name = "pin_memory"
    pin_handle = PinHandle
