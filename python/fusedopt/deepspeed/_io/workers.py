"""The threads that run one handle's transfers, one transfer after another.

A ThreadPoolExecutor will not do. Ctrl-C in its `submit` can queue work and lose the future, it
takes no more pieces once Python starts to exit, and in a forked child it waits for ever.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from queue import SimpleQueue

from .transfer import Piece, Transfer

_everyone: weakref.WeakSet[Workers] = weakref.WeakSet()
_unfinished: set[Transfer] = set()


class Workers:
    def __init__(self, count: int) -> None:
        self._count = count
        self.reset()
        _everyone.add(self)

    def reset(self) -> None:
        # For the records of the handle. A signal handler that saves a checkpoint may take it again.
        self.lock = threading.RLock()
        self._crew: _Crew | None = None

    def submit(self, transfer: Transfer, record: partial[None]) -> None:
        """`record` is a call into C. It is made if and only if the transfer is queued."""
        if self._crew is None:
            crew = _Crew(self._count)
            # The threads know the crew and not this object, which can therefore be collected.
            weakref.finalize(self, crew.dismiss).atexit = False
            crew.start()
            self._crew = crew
        queue = partial(self._crew.transfers.put, transfer)
        # Python handles no signal between these.
        list(map(partial.__call__, (record, partial(_unfinished.add, transfer), queue)))


class _Crew:
    """A leader takes the transfers in turn, and shares the pieces of each with its helpers."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.transfers: SimpleQueue[Transfer | None] = SimpleQueue()
        self._pieces: SimpleQueue[Piece | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()

    def start(self) -> None:
        for job in (self._lead, *[self._help] * (self._count - 1)):
            _Worker(target=job, name="fusedopt-io", daemon=True).start()

    def dismiss(self) -> None:
        self.transfers.put(None)

    def _lead(self) -> None:
        while transfer := self.transfers.get():
            transfer.run(self._count, self._run_together)
            _unfinished.discard(transfer)
            del transfer  # Or an idle thread would keep the tensor.
        for _ in range(self._count - 1):
            self._pieces.put(None)

    def _help(self) -> None:
        while piece := self._pieces.get():
            self._outcomes.put(_outcome_of(piece))
            del piece

    def _run_together(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces[1:]:
            self._pieces.put(piece)
        outcomes = [_outcome_of(pieces[0]), *(self._outcomes.get() for _ in pieces[1:])]
        if failure := next(filter(None, outcomes), None):
            raise failure


class _Worker(threading.Thread):
    pass


def is_worker() -> bool:
    return isinstance(threading.current_thread(), _Worker)


def _outcome_of(piece: Piece) -> Exception | None:
    try:
        piece()
    except Exception as error:
        return error
    return None


def _finish_all() -> None:
    for transfer in _unfinished.copy():
        transfer.join()


def _start_afresh() -> None:
    while _unfinished:  # Another thread began these during the fork, or Ctrl-C ended the wait.
        _unfinished.pop().disown()
    for workers in _everyone:
        workers.reset()


# So the child sees whole buffers. Besides, Linux does not define direct I/O that spans a fork.
os.register_at_fork(before=_finish_all, after_in_child=_start_afresh)
# As concurrent.futures does, since the children of multiprocessing skip `atexit`.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
