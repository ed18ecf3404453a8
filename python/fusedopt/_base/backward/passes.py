"""Follows a backward pass from inside, to learn whether it ends or fails."""

from __future__ import annotations

from collections.abc import Callable

import torch


class Pass:
    """One call of backward(), with those that reentrant checkpointing makes inside it."""

    has_ended = has_failed = is_watched = False

    def watch(self, on_pause: Callable[[], None]) -> None:
        """Has `on_pause` called at the end of the innermost call, and of each one around it."""
        if not self.is_watched:
            self.is_watched = True
            torch.autograd.Variable._execution_engine.queue_callback(_Callback(self, on_pause))


class _Callback:
    """Autograd calls it if the call ends well, and drops it as the call returns or raises."""

    def __init__(self, watched: Pass, on_pause: Callable[[], None]) -> None:
        self._pass, self._on_pause = watched, on_pause
        self._has_run = False
        self._outer_node: object = None

    def __call__(self) -> None:
        self._on_pause()
        self._has_run, self._outer_node = True, torch._C._current_autograd_node()
        self._pass.has_ended, self._pass.is_watched = self._outer_node is None, False

    def __del__(self) -> None:
        if not self._has_run:
            self._pass.has_failed = True
        elif self._outer_node is not None and torch._C._current_autograd_node() is self._outer_node:
            # Only from here can a callback be queued on the outer call.
            self._pass.watch(self._on_pause)


def is_running() -> bool:
    """Whether this thread is inside a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)
