"""Takes each gradient as it is completed, and updates the parameters in buckets.

A round is all that lies between two calls of step(). It has at most one backward pass that updates.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._engine import Group, name_of
from .hooks import Hooks
from .obstacles import check_options, check_surroundings

# Of gradients. An update costs the host, which can hold a backward pass up, about as long as the
# GPU takes for this much.
BUCKET_BYTES = 192 << 20
# With state on the host the link sets the pace, and its window needs the memory.
_SHARE_BESIDE_A_WINDOW = 3

_PARTLY_APPLIED = "Parameters that this backward pass reached earlier have been updated."


class Stepper(Protocol):
    param_groups: list[Group]

    def _begin_round(self) -> None: ...
    def _update_some(self, params: list[list[Any]]) -> None: ...


class _Round:
    def __init__(self, groups: list[Group]) -> None:
        self.places = {
            id(param): (number, place)
            for number, group in enumerate(groups)
            if group.get("step_in_backward")
            for place, param in enumerate(group["params"])
        }
        self.taken: set[int] = set()
        self.has_ended = False  # Its backward pass, that is.
        # Autograd holds the callback of a pass that is running, and drops that of one that raises.
        self.callback: Callable[[], object] | None = None
        self.bucket: list[tuple[Tensor, Tensor]] = []
        self.bucket_bytes = 0
        has_window = any(group.get("state_device") for group in groups)
        self.most_bytes = BUCKET_BYTES // (_SHARE_BESIDE_A_WINDOW if has_window else 1)
        self.stream: torch.cuda.Stream | None = None  # On which the bucket's gradients are ready.
        self.stream_key: tuple[int, int] | None = None
        self.streams: set[torch.cuda.Stream] = set()

    @property
    def was_interrupted(self) -> bool:
        return self.callback is not None and self.callback() is None


class InBackward:
    def __init__(self, optimizer: Stepper) -> None:
        self._optimizer: Stepper = weakref.proxy(optimizer)
        self._hooks = Hooks(self._on_gradient)
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._round: _Round | None = None
        self._accumulating = 0
        self._is_cleared = False

    def follow_groups(self) -> None:
        groups = self._optimizer.param_groups
        self._hooks.keep_on(p for g in groups if g.get("step_in_backward") for p in g["params"])

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def end_round(self) -> bool:
        """For step(). Returns whether there was one. What a failed pass left waiting is dropped."""
        ended, self._round = self._round, None
        if ended:
            for stream in ended.streams:
                torch.cuda.current_stream(stream.device).wait_stream(stream)
        return ended is not None

    def _on_gradient(self, param: Tensor) -> None:
        if param.grad is None:
            return
        with self._lock:
            if self._round and self._round.was_interrupted:
                self._round = None
            if self._accumulating and not self._round:
                return
            try:
                self._take(param, self._round or self._begin())
            except BaseException:
                param.grad = None  # Or step() would apply what has been refused.
                raise

    def _begin(self) -> _Round:
        groups = self._optimizer.param_groups
        check_options(groups)
        begun = _Round(groups)
        if not self._is_cleared:
            check_surroundings(begun.places)
            self._is_cleared = True
        self._optimizer._begin_round()
        self._round = begun
        return begun

    def _take(self, param: Tensor, current: _Round) -> None:
        if id(param) not in current.places:
            return
        if current.has_ended or id(param) in current.taken:
            raise RuntimeError(self._second_pass(current, param))
        if current.callback is None:
            self._call_back_at_the_end(current)
        stream_key = _stream_key(param)
        if stream_key != current.stream_key:
            self._flush(current)
            current.stream_key = stream_key
            current.stream = torch.cuda.current_stream(param.device) if stream_key else None
            if current.stream is not None:
                current.streams.add(current.stream)
        current.taken.add(id(param))
        grad, param.grad = param.grad, None
        assert grad is not None
        current.bucket.append((param, grad))
        # By the whole tensor, so that every rank that holds a shard fills the same buckets.
        current.bucket_bytes += grad.numel() * grad.element_size()
        if current.bucket_bytes >= current.most_bytes:
            self._flush(current)

    def _call_back_at_the_end(self, current: _Round) -> None:
        def at_the_end() -> None:
            with self._lock:
                self._round = None  # If this fails, the next pass starts afresh.
                self._flush(current)
                self._round = current
                current.callback = None
                # Reentrant checkpointing runs passes inside the nodes of another.
                outer = torch._C._current_autograd_node()
                current.has_ended = outer is None
                if outer is not None:
                    self._watch_outer_pass(current, outer)

        current.callback = weakref.ref(at_the_end)
        torch.autograd.Variable._execution_engine.queue_callback(at_the_end)

    def _watch_outer_pass(self, current: _Round, node: Any) -> None:
        """A callback can be queued on it only from inside, so from the nodes that come next."""

        def from_inside(_: object) -> None:
            with self._lock:
                for handle in handles:
                    handle.remove()
                if current.callback is None:
                    self._call_back_at_the_end(current)

        handles = [each.register_prehook(from_inside) for each, _ in node.next_functions if each]

    def _flush(self, current: _Round) -> None:
        bucket, current.bucket, current.bucket_bytes = current.bucket, [], 0
        if not bucket:
            return
        groups = self._optimizer.param_groups
        params: list[list[Any]] = [[None] * len(group["params"]) for group in groups]
        try:
            for param, grad in bucket:
                number, place = current.places[id(param)]
                params[number][place], param.grad = param, grad
            is_current = _stream_key(bucket[0][0]) == current.stream_key
            with contextlib.nullcontext() if is_current else torch.cuda.stream(current.stream):
                self._optimizer._update_some(params)
        except RuntimeError as error:
            if len(current.taken) > len(bucket):
                error.args = (str(error).replace("Nothing was changed.", _PARTLY_APPLIED),)
            raise
        finally:
            for param, _ in bucket:
                param.grad = None

    def _second_pass(self, current: _Round, param: Tensor) -> str:
        groups = self._optimizer.param_groups
        number, place = current.places[id(param)]
        name = name_of(groups, sum(len(group["params"]) for group in groups[:number]) + place)
        outcome = "This pass has updated nothing." if current.has_ended else _PARTLY_APPLIED
        return (
            f"a second backward pass reached {name} before step(), but step_in_backward has "
            "applied the first. Run all but the last pass of a step inside "
            "`with optimizer.accumulating():`, call step() after every last one, and checkpoint "
            f"with use_reentrant=False. {outcome}"
        )


def _stream_key(param: Tensor) -> tuple[int, int] | None:
    """Tells streams apart without making a Stream for every gradient."""
    device = param.get_device()
    return (device, torch._C._cuda_getCurrentRawStream(device)) if param.is_cuda else None
