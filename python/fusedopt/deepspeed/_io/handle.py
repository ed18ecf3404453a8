"""DeepSpeed's `aio_handle`, with the arguments of every release."""

from __future__ import annotations

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Union

from torch import Tensor

from .pinned import PinHandle
from .transfer import SECTOR, Transfer

File = Union[str, "os.PathLike[str]", int]

# libaio keeps a disk busy with a queue for each thread. Here that takes more threads.
_FEWEST_THREADS = 4


class AioHandle(PinHandle):
    """Transfers run in the order of their calls. Those that start one return 0, as DeepSpeed's."""

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
        *,
        num_threads: int | None = None,  # The last argument's name from 0.15.0 to 0.15.2.
    ) -> None:
        self._block_size, self._queue_depth = block_size, queue_depth
        self._single_submit, self._overlap_events = single_submit, overlap_events
        self._parallelism = intra_op_parallelism if num_threads is None else num_threads
        if self._parallelism < 1:
            raise ValueError(f"async_io needs at least one thread, not {self._parallelism}")
        self._threads = max(self._parallelism, _FEWEST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "fusedopt-io")
        self._pending: list[tuple[Transfer, bool]] = []  # With whether to validate it.
        self._lock = threading.Lock()

    def async_pread(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self._start(Transfer(buffer, filename, file_offset, writes=False))

    def async_pwrite(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self._start(Transfer(buffer, filename, file_offset, writes=True))

    def wait(self) -> int:
        """Returns how many transfers finished. All are over before a failure is raised."""
        with self._lock, contextlib.ExitStack() as stack:
            pending, self._pending = self._pending, []
            for transfer, validate in reversed(pending):
                stack.callback(_finish, transfer, validate)
        return len(pending)

    def sync_pread(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self.pwrite(buffer, filename, False, False, file_offset)

    def pread(
        self, buffer: Tensor, filename: File, validate: bool, later: bool, file_offset: int = 0
    ) -> int:
        self._start(Transfer(buffer, filename, file_offset, writes=False), validate)
        return 0 if later else self.wait()

    def pwrite(
        self, buffer: Tensor, filename: File, validate: bool, later: bool, file_offset: int = 0
    ) -> int:
        self._start(Transfer(buffer, filename, file_offset, writes=True), validate)
        return 0 if later else self.wait()

    def read(self, buffer: Tensor, filename: File, validate: bool, file_offset: int = 0) -> int:
        return self._run_alone(Transfer(buffer, filename, file_offset, writes=False), validate)

    def write(self, buffer: Tensor, filename: File, validate: bool, file_offset: int = 0) -> int:
        return self._run_alone(Transfer(buffer, filename, file_offset, writes=True), validate)

    def get_alignment(self) -> int:
        """As DeepSpeed's, since the layout of its files follows from it."""
        return self._parallelism * SECTOR

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._parallelism

    get_thread_count = get_intra_op_parallelism

    def _start(self, transfer: Transfer, validate: bool = False) -> int:
        with self._lock:
            earlier = self._pending[-1][0].pieces if self._pending else []
            transfer.start(self._pool, self._threads, after=earlier)
            self._pending.append((transfer, validate))
        return 0

    def _run_alone(self, transfer: Transfer, validate: bool) -> int:
        """Leaves what is pending for `wait` to count."""
        transfer.start(self._pool, self._threads, after=[])
        _finish(transfer, validate)
        return 0


def _finish(transfer: Transfer, validate: bool) -> None:
    transfer.finish()
    if validate:
        transfer.validate()
