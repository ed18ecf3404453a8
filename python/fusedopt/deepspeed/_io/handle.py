"""DeepSpeed's `aio_handle`, with the arguments of every release."""

from __future__ import annotations

import logging
import os
import weakref
from functools import partial
from typing import Union

from torch import Tensor

from .pinned import PinHandle
from .transfer import SECTOR, Transfer, suits_direct_io
from .workers import Workers, is_worker

File = Union[str, "os.PathLike[str]", int]

# libaio keeps a disk busy with a queue for each thread. Here that takes more threads.
_FEWEST_THREADS = 4


class AioHandle(PinHandle):
    """Transfers run in the order of their calls. Those that start one return 0, as DeepSpeed's."""

    name = "async_io"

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
        self._workers = Workers(max(self._parallelism, _FEWEST_THREADS))
        # Those whose end nobody has been told of, each with whether `wait` counts it.
        self._pending: dict[Transfer, bool] = {}
        weakref.finalize(self, _see_out, self._pending)

    def async_pread(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, True, file_offset)

    def async_pwrite(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self.pwrite(buffer, filename, False, True, file_offset)

    def wait(self) -> int:
        """Returns how many transfers finished. All are over before a failure is raised.

        If it is interrupted, they are all still pending.
        """
        with self._workers.lock:
            failure = _first_failure(self._pending)
            count = sum(self._pending.values())
            self._pending.clear()
        if failure:
            raise failure
        return count

    def sync_pread(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self.pwrite(buffer, filename, False, False, file_offset)

    def pread(
        self, buffer: Tensor, filename: File, validate: bool, later: bool, file_offset: int = 0
    ) -> int:
        self._start(buffer, filename, file_offset, validate, writes=False)
        return 0 if later else self.wait()

    def pwrite(
        self, buffer: Tensor, filename: File, validate: bool, later: bool, file_offset: int = 0
    ) -> int:
        self._start(buffer, filename, file_offset, validate, writes=True)
        return 0 if later else self.wait()

    def read(self, buffer: Tensor, filename: File, validate: bool, file_offset: int = 0) -> int:
        transfer = self._start(buffer, filename, file_offset, validate, writes=False, counts=False)
        return self._wait_for(transfer)

    def write(self, buffer: Tensor, filename: File, validate: bool, file_offset: int = 0) -> int:
        transfer = self._start(buffer, filename, file_offset, validate, writes=True, counts=False)
        return self._wait_for(transfer)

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

    def _start(
        self,
        buffer: Tensor,
        file: File,
        offset: int,
        validate: bool,
        *,
        writes: bool,
        counts: bool = True,
    ) -> Transfer:
        with self._workers.lock:
            if writes and not suits_direct_io(buffer):
                # It is copied now, and an earlier read may have yet to fill it.
                for earlier in self._pending:
                    if not earlier.writes:
                        earlier.join()
            transfer = Transfer(buffer, file, offset, writes=writes, validates=validate)
            self._workers.submit(transfer, partial(self._pending.update, {transfer: counts}))
        return transfer

    def _wait_for(self, transfer: Transfer) -> int:
        """Leaves the earlier ones, which are over too, for `wait` to report."""
        transfer.join()
        with self._workers.lock:
            self._pending.pop(transfer, None)
        if transfer.failure:
            raise transfer.failure
        return 0


def _first_failure(transfers: dict[Transfer, bool]) -> Exception | None:
    for transfer in transfers:
        transfer.join()
    return next(filter(None, [transfer.failure for transfer in transfers]), None)


def _see_out(pending: dict[Transfer, bool]) -> None:
    """For a handle that is dropped, or left at exit, with no last `wait`."""
    # The garbage collector may call this on the very thread that has to do the work.
    if not is_worker() and (failure := _first_failure(pending)):
        logging.getLogger("fusedopt").error("fusedopt: nothing waited for this: %s", failure)
