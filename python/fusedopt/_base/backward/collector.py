"""Takes each gradient as backward completes it, and hands them to a sink in buckets."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..._compat import stream_address
from ..._distributed import inner, is_dtensor
from .hooks import Hooks
from .passes import Pass

Bucket = list[tuple[Tensor, Tensor]]  # Parameters, each with the gradient that was taken from it.


class Sink(Protocol):
    bucket_bytes: int

    def admits(self, param: Tensor, current: Pass) -> bool:
        """Whether it wants this parameter's gradient."""

    def receive(self, bucket: Bucket) -> None:
        """The gradients are ready on the current stream."""

    def pause(self) -> None:
        """The pass has ended, or one that runs inside it."""


class Collector:
    """A gradient goes to the first sink that admits it. `before` runs ahead of its accumulation."""

    def __init__(self, sinks: Sequence[Sink], before: Callable[[Tensor, Pass], None]) -> None:
        self._sinks, self._before = sinks, before
        self.hooks = Hooks(self._on_arrival, self._on_gradient)
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._pass: Pass | None = None
        self._bucket: Bucket = []
        self._bytes = 0
        self._sink = sinks[0]  # For which the bucket is...
        self._stream: torch.cuda.Stream | None = None  # ...and on which its gradients are ready.
        self._stream_key: tuple[int, int] | None = None
        self._used_streams: set[torch.cuda.Stream] = set()

    def settle(self) -> None:
        """Has the current streams wait for the sinks. Drops what a failed pass left waiting."""
        self._pass, self._bucket, self._bytes = None, [], 0
        while self._used_streams:
            stream = self._used_streams.pop()
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def _on_arrival(self, param: Tensor) -> None:
        if param.grad is not None:
            with self._lock:
                self._before(param, self._watched_pass())

    def _on_gradient(self, param: Tensor) -> None:
        if param.grad is None:
            return
        with self._lock:
            current = self._watched_pass()
            for sink in self._sinks:
                if sink.admits(param, current):
                    return self._take(param, sink)

    def _watched_pass(self) -> Pass:
        if self._pass is None or self._pass.has_ended or self._pass.has_failed:
            self._pass, self._bucket, self._bytes = Pass(), [], 0
        self._pass.watch(self._pause)
        return self._pass

    def _take(self, param: Tensor, sink: Sink) -> None:
        grad, param.grad = param.grad, None
        assert grad is not None
        stream_key = _stream_key(param)
        if sink is not self._sink or stream_key != self._stream_key:
            self._flush()
            self._sink, self._stream_key = sink, stream_key
            self._stream = torch.cuda.current_stream(stream_key[0]) if stream_key else None
        self._bucket.append((param, grad))
        # By the whole tensor, so that every rank that holds a shard fills the same buckets.
        self._bytes += grad.numel() * grad.element_size()
        if self._bytes >= sink.bucket_bytes:
            self._flush()

    def _pause(self) -> None:
        with self._lock:
            self._flush()
            for sink in self._sinks:
                sink.pause()

    def _flush(self) -> None:
        bucket, self._bucket, self._bytes = self._bucket, [], 0
        if not bucket:
            return
        is_current = _stream_key(bucket[0][0]) == self._stream_key
        with contextlib.nullcontext() if is_current else torch.cuda.stream(self._stream):
            if self._stream is not None:
                self._used_streams.add(self._stream)
                _secure_shards(bucket, self._stream)
            self._sink.receive(bucket)


def _stream_key(param: Tensor) -> tuple[int, int] | None:
    """Of the stream that makes its gradient. It tells streams apart without making a Stream."""
    if param.is_cuda:
        device = param.get_device()
    elif is_dtensor(param) and param.device_mesh.device_type == "cuda":  # type: ignore[attr-defined]
        device = torch.cuda.current_device()
    else:
        return None
    return device, stream_address(device)


def _secure_shards(bucket: Bucket, stream: torch.cuda.Stream) -> None:
    """FSDP2 counts on its gradients being neither read nor freed before the pass has ended."""
    for shard in (inner(grad) for _, grad in bucket if is_dtensor(grad)):
        if shard.is_cuda:
            shard.record_stream(stream)  # Its memory may be from another, which would reuse it.
        else:
            stream.synchronize()  # Under CPUOffloadPolicy it is still on its way to the host.
