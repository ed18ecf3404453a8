"""Keeps Ctrl-C, and every other signal that Python handles, from cutting a step in two.

DeepSpeed's loops advance a count and then call an op, one tensor after another.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS: list[int] = sorted(signal.valid_signals())


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Their handlers run at the end. A signal mask would not do, as any thread can take one."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Handlers run on the main thread alone.
        return
    handlers = {each: handler for each in _SIGNALS if callable(handler := signal.getsignal(each))}
    with contextlib.ExitStack() as arrived, contextlib.ExitStack() as restoring:
        is_deferring = True

        def defer(number: int, frame: FrameType | None) -> None:
            if is_deferring:
                arrived.callback(handlers[number], number, frame)
            else:  # Another signal has cut the restoring short.
                handlers[number](number, frame)

        try:
            for number, handler in handlers.items():
                restoring.callback(signal.signal, number, handler)
                signal.signal(number, defer)
            yield
        finally:
            is_deferring = False
