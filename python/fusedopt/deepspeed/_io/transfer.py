"""One read or write of a tensor, in pieces that run side by side."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import io
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..._compat import inference_mode
from .pinned import aligned_like, bytes_in

Piece = Callable[[], None]

SECTOR = 512  # Direct I/O wants addresses, offsets and sizes to be multiples of at least this.
# A piece is one system call, which the kernel splits further. Each costs a turn at the GIL.
_SMALLEST_PIECE = 4 << 20


class Transfer:
    """It needs nothing more from the thread that made it, which Ctrl-C may stop at any point."""

    def __init__(
        self,
        tensor: Tensor,
        file: str | os.PathLike[str] | int,
        offset: int,
        *,
        writes: bool,
        validates: bool,
    ) -> None:
        # A caller's descriptor is opened anew: its flags are not ours to change.
        path = f"/proc/self/fd/{file}" if isinstance(file, int) else os.fspath(file)
        self._name = os.readlink(path) if isinstance(file, int) else path
        if offset < 0:
            raise ValueError(f"an offset into {self._name} cannot be {offset}")
        self.writes, self._validates = writes, validates
        self._tensor, self._offset = tensor.data, offset
        self._size = bytes_in(tensor)
        self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._staged = self._tensor if suits_direct_io(tensor) else self._stand_in()
        self._file = io.FileIO(path, "w" if writes else "r", opener=_open)
        self.failure: Exception | None = None
        self.is_over = False
        # Not an Event, whose Python can be interrupted while it holds a lock that the setter needs.
        self._running = threading.Lock()
        self._running.acquire()

    def run(self, threads: int, run_together: Callable[[Sequence[Piece]], None]) -> None:
        length = _SMALLEST_PIECE * max(1, -(-self._size // (threads * _SMALLEST_PIECE)))
        pieces = [
            partial(self._move, start, min(length, self._size - start))
            for start in range(0, max(self._size, 1), length)
        ]
        try:
            with self._naming_the_file(), self._file:  # NFS reports a full disk on closing.
                run_together(pieces)
                if self._validates:
                    self._validate()
            if not self.writes and self._staged is not self._tensor:
                self._deliver()
        except Exception as error:
            self.failure = error
        self._end()

    def disown(self) -> None:
        """For a forked child, which lacks the threads that were running it."""
        if not self.is_over:
            self._file.close()
            self.failure = self._error(errno.ECANCELED, "the process forked in the meantime")
            self._end()

    def join(self) -> None:
        if not self.is_over:
            with self._running:
                pass

    def _end(self) -> None:
        self.is_over = True
        self._running.release()

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._error(error.errno, error.strerror) from None

    def _error(self, number: int | None, cause: str | None) -> OSError:
        action = f"could not {'write' if self.writes else 'read'} {self._size} bytes"
        return OSError(number, f"fusedopt {action} at offset {self._offset} ({cause})", self._name)

    def _validate(self) -> None:
        with open(f"/proc/self/fd/{self._file.fileno()}", "rb") as file:
            file.seek(self._offset)
            if file.read(self._size) != memory_of(self._staged, 0, self._size).tobytes():
                raise OSError(errno.EIO, "the file differs from the tensor")

    def _stand_in(self) -> Tensor:
        count = self._tensor.numel()
        staged = aligned_like(self._tensor, count)[:count].view(self._tensor.shape)
        return staged.copy_(self._tensor) if self.writes else staged

    def _deliver(self) -> None:
        """Streams and inference mode belong to a thread, and this is not the caller's."""
        stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        with stream, inference_mode():
            self._tensor.copy_(self._staged)

    def _move(self, start: int, length: int) -> None:
        rest, position = memory_of(self._staged, start, length), self._offset + start
        while len(rest):
            count = self._call(rest, position)
            if not count:
                size = os.fstat(self._file.fileno()).st_size
                raise OSError(errno.EIO, f"the file ends after {size} bytes")
            rest, position = rest[count:], position + count

    def _call(self, memory: memoryview, position: int) -> int:
        """Returns how many bytes moved, which may be fewer than were asked for."""
        call, descriptor = os.pwritev if self.writes else os.preadv, self._file.fileno()
        try:
            return call(descriptor, [memory], position)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        # Direct I/O refuses what is not aligned to the disk's blocks. The page cache takes it.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        return call(descriptor, [memory], position)


def memory_of(tensor: Tensor, start: int, length: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * length).from_address(tensor.data_ptr() + start))


def suits_direct_io(tensor: Tensor) -> bool:
    on_host = tensor.device.type == "cpu" and tensor.layout == torch.strided
    return on_host and tensor.is_contiguous() and tensor.data_ptr() % SECTOR == 0


def _open(path: str, flags: int) -> int:
    flags &= ~os.O_TRUNC  # A write leaves the rest of its file.
    try:
        return os.open(path, flags | os.O_DIRECT, 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Which is how a file system says that it has no O_DIRECT.
            raise
    return os.open(path, flags, 0o600)
