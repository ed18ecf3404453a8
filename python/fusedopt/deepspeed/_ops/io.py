"""The ops behind offload to NVMe."""

from __future__ import annotations

from torch import Tensor

from .._io import AioHandle, PinHandle
from .base import Op


class AsyncIoOp(Op):
    name = "async_io"
    aio_handle = AioHandle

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
        return AioHandle().read(buffer, filename, validate)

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
        return AioHandle().write(buffer, filename, validate)

    def deepspeed_memcpy(self, target: Tensor, source: Tensor, /) -> int:
        target.data.copy_(source.detach().reshape(target.shape))
        return 0


class PinMemoryOp(Op):
    name = "pin_memory"
    pin_handle = PinHandle
