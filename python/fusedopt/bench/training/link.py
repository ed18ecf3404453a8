"""How fast the link to the GPU is, which sets the pace with state on the host."""

from __future__ import annotations

import statistics
import time

import torch

from ..._engine import pinned_zeros

_BYTES = 256 << 20
_COPIES, _ROUNDS = 4, 5


def link_bytes_per_second(gpu: torch.device) -> float:
    """In each direction, while torch copies pinned memory both ways at once."""
    on_gpu = torch.empty(2, _BYTES, dtype=torch.uint8, device=gpu)
    # torch's own pinned memory would stay in its cache, and be laid to every recipe.
    (on_host,) = pinned_zeros([on_gpu], gpu.index)
    inbound, outbound = torch.cuda.Stream(gpu), torch.cuda.Stream(gpu)
    seconds = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize(gpu)
        start = time.perf_counter()
        for _ in range(_COPIES):
            with torch.cuda.stream(inbound):
                on_gpu[0].copy_(on_host[0], non_blocking=True)
            with torch.cuda.stream(outbound):
                on_host[1].copy_(on_gpu[1], non_blocking=True)
        torch.cuda.synchronize(gpu)
        seconds.append(time.perf_counter() - start)
    return _COPIES * _BYTES / statistics.median(seconds)
