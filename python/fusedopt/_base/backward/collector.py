"""Takes each gradient as backward completes it, and hands them to a sink in buckets."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from ..._distributed import inner, is_dtensor
from .claims import Claim
from .hooks import Hooks
from .passes import Pass

Bucket = list[tuple[Tensor, Tensor]]  # Parameters, each with the gradient that was taken from it.


class Sink(Protocol):
    bucket_bytes: int

    def admits(self, param: Tensor, current: Pass) -> bool:
        """Whether it wants this gradient. If it raises, the gradient is dropped."""

    def receive(self, bucket: Bucket) -> None:
        """The gradients are ready on the current stream."""


class Collector:
    def __init__(self, claim: Claim, sink: Sink) -> None:
        self._claim = claim
        self._sink: Sink = weakref.proxy(sink)
        self._hooks = Hooks(self._on_gradient)
        claim.on_loss = self._hooks.remove
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._pass: Pass | None = None
        self._bucket: Bucket = []
        self._bytes = 0
        self._stream: torch.cuda.Stream | None = None  # On which the bucket's gradients are ready.
        self._stream_key: tuple[int, int] | None = None
        self._used_streams: set[torch.cuda.Stream] = set()

    def follow(self, params: Iterable[Tensor]) -> tuple[list[Tensor], set[int]]:
        """Returns the parameters that are new to it, and the ids of those that it has lost."""
        wanted = {id(param): param for param in params}
        self._claim.extend(wanted)
        lost = self._claim.lost_among(wanted)
        return self._hooks.keep_on(p for key, p in wanted.items() if key not in lost), lost

    def settle(self) -> None:
        """Has the current streams wait for the sink. Drops what a failed pass left waiting."""
        self._pass, self._bucket, self._bytes, self._stream_key = None, [], 0, None
        self._stream = None
        while self._used_streams:
            stream = self._used_streams.pop()
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def _on_gradient(self, param: Tensor) -> None:
        if param.grad is None:
            return
        with self._lock:
            current = self._pass
            if current is None or current.has_ended or current.has_failed:
                current = self._pass = Pass()
                self._bucket, self._bytes = [], 0
            current.watch(self._flush)
            try:
                if self._sink.admits(param, current):
                    self._take(param)
            except BaseException:
                param.grad = None  # Or step() would apply what has been refused.
                raise

    def _take(self, param: Tensor) -> None:
        stream_key = _stream_key(param)
        if stream_key != self._stream_key:
            self._flush()
            self._stream_key = stream_key
            self._stream = torch.cuda.current_stream(stream_key[0]) if stream_key else None
        grad, param.grad = param.grad, None
        assert grad is not None
        self._bucket.append((param, grad))
        # By the whole tensor, so that every rank that holds a shard fills the same buckets.
        self._bytes += grad.numel() * grad.element_size()
        if self._bytes >= self._sink.bucket_bytes:
            self._flush()

    def _flush(self) -> None:
        with self._lock:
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
    return device, torch._C._cuda_getCurrentRawStream(device)


def _secure_shards(bucket: Bucket, stream: torch.cuda.Stream) -> None:
    """FSDP2 counts on its gradients being neither read nor freed before the pass has ended."""
    for shard in (inner(grad) for _, grad in bucket if is_dtensor(grad)):
        if shard.is_cuda:
            shard.record_stream(stream)  # Its memory may be from another, which would reuse it.
        else:
            stream.synchronize()  # Under CPUOffloadPolicy it is still on its way to the host.
