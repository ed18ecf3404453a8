"""Counts the steps that were skipped for their norm, which only the device finds out."""

from __future__ import annotations

import ctypes

import torch

from .backend import current_backend
from .native import CPU


class _Skips(ctypes.Structure):
    _fields_ = (
        ("total", ctypes.c_uint64),
        ("in_a_row", ctypes.c_uint64),
        ("latest", ctypes.c_uint64),
    )


class SkipCounter:
    """The kernels write straight into host memory, so looking costs no copy and no wait."""

    def __init__(self) -> None:
        self._by_device: dict[int, _Skips] = {}
        self._latest = _Skips()
        self.step = 1  # The number of the step that is under way, or comes next.
        self.is_capturing = False

    def record_for(self, device: int) -> tuple[int, int]:
        """The address of the device's counts, and Control::step."""
        skips = self._by_device.get(device)
        if skips is None:
            skips = self._by_device[device] = (
                _Skips()
                if device == CPU
                else _Skips.from_address(current_backend().lasting_skips(device))
            )
        self._latest = skips
        return ctypes.addressof(skips), 0 if self.is_capturing else self.step

    def in_a_row(self) -> int:
        """The latest run of skips, as far as the device has come."""
        return int(self._latest.in_a_row)

    def total(self) -> int:
        """Waits for the devices."""
        for device in self._by_device.keys() - {CPU}:
            torch.cuda.synchronize(device)
        return sum(skips.total for skips in self._by_device.values())
