"""Gathers the facts that the report is made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import metadata

from .._loader.backends import Backend, find_backends
from .._loader.catalog import Catalog, read_catalog
from .._loader.choice import Choice, choose
from .._loader.loading import forced_backend
from .._loader.machine import Driver, Gpu, Machine, dotted, major_minor, read_driver, read_machine
from .trial import Trial, devices_of, run_trial


@dataclass(frozen=True)
class Findings:
    backends: Sequence[Backend]
    catalog: Catalog
    driver: Driver | None
    machine: Machine  # With all of the driver's GPUs.
    forced: str | None
    trial: Trial

    def narrowed(self, gpus: tuple[Gpu, ...]) -> Machine:
        return replace(self.machine, gpus=gpus)

    def choice(self, gpus: tuple[Gpu, ...]) -> Choice:
        """What the loader does for an optimizer on these GPUs."""
        failures: dict[str, str] = {}
        if self.trial.loading and self.trial.crash:
            failures[self.trial.loading] = self.trial.crash
        for device, its_gpus in devices_of(self.driver).items():
            if set(its_gpus) <= set(gpus):
                failures |= self.trial.failures.get(device, {})
        return choose(self.backends, self.narrowed(gpus), self.forced, failures)


def gather(take_steps: bool) -> Findings:
    backends, driver = find_backends(), read_driver()
    trial = run_trial(backends, driver, take_steps)
    machine = read_machine(trial.torch)
    if driver:
        machine = replace(machine, driver_cuda=driver.cuda, gpus=driver.gpus)
    if trial.torch is None:
        machine = replace(machine, broken_torch=_torch_on_disk())
    return Findings(backends, read_catalog(), driver, machine, forced_backend(), trial)


def _torch_on_disk() -> str | None:
    try:
        return dotted(major_minor(metadata.version("torch")))
    except (ImportError, OSError, TypeError, ValueError):  # Its metadata is absent or damaged.
        return None
