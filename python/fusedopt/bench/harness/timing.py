"""The clock: wall time of eight calls between two synchronizations, median of five."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .device import Device

CALLS_PER_BURST = 8
BURSTS = 5
WARM_UP_CALLS = 3

_COPY_BYTES = {"cpu": 1 << 30, "cuda": 2 << 30}  # Far beyond any cache.
_SHORTEST_PAUSE = 30e-6  # Well above the time that it takes to launch a stall.


@dataclass(frozen=True)
class Pause:
    """Untimed host work before each call.

    Subtracting the work's own time would flatter a GPU, which makes headway meanwhile, and
    leaving it in would blame a step that the host holds back. So the host and the device both
    stand still for one fixed span, the work happens within it, and that span is subtracted.
    """

    work: Callable[[], None]
    stall_device: Callable[[], None]
    seconds: float

    @classmethod
    def around(cls, work: Callable[[], None], device: Device) -> Pause:
        typical = statistics.median(_time(work) for _ in range(BURSTS))
        return cls(work, *device.make_stall(_SHORTEST_PAUSE + 2 * typical))

    def __call__(self) -> None:
        end = time.perf_counter() + self.seconds
        self.stall_device()
        self.work()
        while time.perf_counter() < end:
            pass


def wall_seconds(call: Callable[[], object], device: Device, pause: Pause | None = None) -> float:
    def burst() -> None:
        for _ in range(CALLS_PER_BURST):
            if pause:
                pause()
            call()
        device.synchronize()

    device.synchronize()
    seconds = statistics.median(_time(burst) for _ in range(BURSTS)) / CALLS_PER_BURST
    return seconds - pause.seconds if pause else seconds


def host_seconds(call: Callable[[], object], device: Device, pause: Pause | None = None) -> float:
    """The time until one call on an idle device returns."""
    times = []
    for _ in range(BURSTS):
        if pause:
            pause.work()
        device.synchronize()
        times.append(_time(call))
    return statistics.median(times)


def copy_bandwidth(device: Device) -> float:
    """Bytes read plus bytes written per second by a plain copy, which sets the floor."""
    elements = min(_COPY_BYTES[device.torch.type], device.free_bytes() // 4) // 4
    source = torch.ones(elements, device=device.torch)
    target = torch.empty_like(source)
    for _ in range(WARM_UP_CALLS):
        target.copy_(source)
    return 2 * elements * source.element_size() / wall_seconds(lambda: target.copy_(source), device)


def _time(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
