"""One read or write of a tensor, in pieces that run side by side."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
from collections.abc import Sequence
from concurrent.futures import Executor, Future, wait

import torch
from torch import Tensor

from .pinned import aligned_bytes

SECTOR = 512  # Direct I/O wants addresses, offsets and sizes to be multiples of at least this.
# A piece is one system call, which the kernel splits further. Each costs a turn at the GIL.
_SMALLEST_PIECE = 4 << 20


class Transfer:
    def __init__(
        self, tensor: Tensor, file: str | os.PathLike[str] | int, offset: int, *, writes: bool
    ) -> None:
        # A caller's descriptor is opened anew: its flags are not ours to change.
        path = f"/proc/self/fd/{file}" if isinstance(file, int) else os.fspath(file)
        self.name = os.readlink(path) if isinstance(file, int) else path
        if offset < 0:
            raise ValueError(f"an offset into {self.name} cannot be {offset}")
        self._tensor, self._offset, self._writes = tensor.data, offset, writes
        self._size = tensor.numel() * tensor.element_size()
        self._staged = self._tensor if _suits_direct_io(tensor) else self._stand_in()
        self._descriptor = _open(path, os.O_WRONLY | os.O_CREAT if writes else os.O_RDONLY)
        self.pieces: list[Future[None]] = []

    def start(self, pool: Executor, threads: int, after: Sequence[Future[None]]) -> None:
        length = _SMALLEST_PIECE * max(1, -(-self._size // (threads * _SMALLEST_PIECE)))
        self.pieces = [
            pool.submit(self._move, start, min(length, self._size - start), after)
            for start in range(0, max(self._size, 1), length)
        ]

    def finish(self) -> None:
        """Waits for every piece, and raises if one failed."""
        wait(self.pieces)
        try:
            os.close(self._descriptor)  # Network file systems report a full disk here.
            for piece in self.pieces:
                piece.result()
        except OSError as error:
            action = f"could not {'write' if self._writes else 'read'} {self._size} bytes"
            message = f"fusedopt {action} at offset {self._offset} ({error.strerror})"
            raise OSError(error.errno, message, self.name) from None
        if not self._writes and self._staged is not self._tensor:
            self._tensor.copy_(self._staged)

    def validate(self) -> None:
        with open(self.name, "rb") as file:
            file.seek(self._offset)
            if file.read(self._size) != self._memory(0, self._size).tobytes():
                raise OSError(errno.EIO, "the file differs from the tensor", self.name)

    def _stand_in(self) -> Tensor:
        staged = aligned_bytes(self._size)[: self._size].view(self._tensor.dtype)
        staged = staged.view(self._tensor.shape)
        return staged.copy_(self._tensor) if self._writes else staged

    def _memory(self, start: int, length: int) -> memoryview:
        return memoryview((ctypes.c_ubyte * length).from_address(self._staged.data_ptr() + start))

    def _move(self, start: int, length: int, after: Sequence[Future[None]]) -> None:
        wait(after)
        rest, position = self._memory(start, length), self._offset + start
        while len(rest):
            count = self._call(rest, position)
            if not count:
                size = os.fstat(self._descriptor).st_size
                raise OSError(errno.EIO, f"the file ends after {size} bytes")
            rest, position = rest[count:], position + count

    def _call(self, memory: memoryview, position: int) -> int:
        """Returns how many bytes moved, which may be fewer than were asked for."""
        call = os.pwritev if self._writes else os.preadv
        try:
            return call(self._descriptor, [memory], position)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        # Direct I/O refuses what is not aligned to the disk's blocks. The page cache takes it.
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
        return call(self._descriptor, [memory], position)


def _suits_direct_io(tensor: Tensor) -> bool:
    on_host = tensor.device.type == "cpu" and tensor.layout == torch.strided
    return on_host and tensor.is_contiguous() and tensor.data_ptr() % SECTOR == 0


def _open(path: str, flags: int) -> int:
    try:
        return os.open(path, flags | os.O_DIRECT, 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Which is how a file system says that it has no O_DIRECT.
            raise
    return os.open(path, flags, 0o600)
