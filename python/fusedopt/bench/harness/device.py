"""What the benchmark needs from a CPU or a GPU, so that one method serves both."""

from __future__ import annotations

import ctypes
import functools
import gc
import time
from collections.abc import Callable

import torch

from ..._host import available_bytes

_FASTEST_GPU_CLOCK = 3e9


class Device:
    """The CPU, where a call returns when its work is done."""

    def __init__(self, device: torch.device) -> None:
        self.torch = device

    def synchronize(self) -> None:
        pass

    def free_bytes(self) -> int:
        return available_bytes()

    def reset_peak_bytes(self) -> None:
        pass

    def peak_bytes(self) -> int | None:
        """The most that was allocated since the last reset, where that can be known."""
        return None

    def release_cache(self) -> None:
        """Hands back what the allocators hold and nobody uses."""
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc has it.
            trim(0)

    def make_stall(self, seconds: float) -> tuple[Callable[[], None], float]:
        """Returns a call that holds up queued work for at least this long, and for how long."""
        return lambda: None, seconds


class CudaDevice(Device):
    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cuda", device.index or 0))
        torch.cuda.set_device(self.torch)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def free_bytes(self) -> int:
        unused_cache = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + unused_cache

    def reset_peak_bytes(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def peak_bytes(self) -> int | None:
        # As requested, since the allocator's rounding of the state is not the optimizer's doing.
        return int(torch.cuda.memory_stats().get("requested_bytes.all.peak", 0))

    def release_cache(self) -> None:
        super().release_cache()
        self.synchronize()
        torch.cuda.empty_cache()
        if release_pinned := getattr(torch._C, "_host_emptyCache", None):
            release_pinned()

    def make_stall(self, seconds: float) -> tuple[Callable[[], None], float]:
        stall = functools.partial(torch.cuda._sleep, int(seconds * _FASTEST_GPU_CLOCK))
        repeats = 100
        stall()
        self.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            stall()
        self.synchronize()
        return stall, (time.perf_counter() - start) / repeats


def open_device(device: torch.device) -> Device:
    return CudaDevice(device) if device.type == "cuda" else Device(device)
