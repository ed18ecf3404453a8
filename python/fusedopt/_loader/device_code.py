"""CUDA's rules for which compiled code runs on which GPU and driver."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .machine import TEGRA, Gpu, Machine, Version, major_minor

_TARGET = re.compile(r"(?:sm|compute)_(\d{1,3})(\d)([af]?)")


@dataclass(frozen=True)
class DeviceCode:
    """What a toolkit baked into a binary."""

    cuda: str | None
    archs: tuple[str, ...] = ()
    ptx: tuple[str, ...] = ()

    def is_native_on(self, gpu: Gpu) -> bool:
        return self.target_for(gpu) is not None

    def target_for(self, gpu: Gpu) -> str | None:
        """The machine code that the driver would take, which is the newest that runs there."""
        return next(
            (arch for arch in self.archs[::-1] if _target_covers(arch, gpu.capability)), None
        )

    def obstacle(self, machine: Machine) -> str | None:
        """Says why this code cannot run on all of the machine's GPUs, or returns None."""
        return next(filter(None, (self._obstacle_on(gpu, machine) for gpu in machine.gpus)), None)

    def _obstacle_on(self, gpu: Gpu, machine: Machine) -> str | None:
        if self.cuda is None:
            return f"it was built without CUDA, so it cannot run on {gpu}"
        toolkit = major_minor(self.cuda)
        driver = major_minor(machine.driver_cuda) if machine.driver_cuda else toolkit
        old_driver = f"the driver supports only CUDA {machine.driver_cuda}"

        if self.is_native_on(gpu):
            # Machine code runs on any driver of its toolkit's major version.
            too_old = driver[0] < toolkit[0]
            return f"it was built with CUDA {self.cuda} and {old_driver}" if too_old else None
        baked_in = ", ".join(self.archs + self.ptx) or "nothing"
        no_image = f"it has no machine code for {gpu}, only {baked_in}"
        if not any(_target_covers(target, gpu.capability) for target in self.ptx):
            return no_image
        if not machine.ptx_jit:
            return f"{no_image}, and CUDA_DISABLE_PTX_JIT or CUDA_DISABLE_JIT rules out the PTX"
        if driver < toolkit:
            return f"{no_image}; the PTX is from CUDA {self.cuda} and {old_driver}"
        return None


def _target_covers(target: str, capability: Version) -> bool:
    match = _TARGET.fullmatch(target)
    if match is None:
        return False
    built_for, variant = (int(match[1]), int(match[2])), match[3]
    # NVIDIA promises that machine code runs on later GPUs of its family, but not for Tegra.
    if variant == "a" or (target.startswith("sm_") and TEGRA & {built_for, capability}):
        return capability == built_for
    stays_in_family = target.startswith("sm_") or variant == "f"
    return capability >= built_for and (capability[0] == built_for[0] or not stays_in_family)
