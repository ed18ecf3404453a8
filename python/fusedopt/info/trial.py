"""Imports torch and the backends in a child process, so that a crash is one more finding."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from .._loader import BackendError, load_backend
from .._loader.advice import torch_obstacle
from .._loader.backends import Backend
from .._loader.choice import OLDEST_TORCH_OF_CLASSES, obstacle
from .._loader.loading import forced_backend, try_backend
from .._loader.machine import Driver, Gpu, TorchBuild, major_minor, read_machine, read_torch

_PATIENCE_SECONDS = 300
IMPORTING_TORCH = "importing torch"


@dataclass
class Trial:
    """What the child has found. Devices go by their names in torch."""

    torch: TorchBuild | None = None
    torch_error: str | None = None
    rocm_gpus: int = 0
    cpu_isa: str = "unknown"  # The best instruction set that it has. Only a backend can tell.
    cpu_kernels: str | None = None
    bad_setting: str | None = None
    failures: dict[str, dict[str, str]] = field(default_factory=dict)  # By device and backend.
    steps: dict[str, str | None] = field(default_factory=dict)  # What went wrong, by device.
    activity: str | None = "starting"  # None once the child is done.
    loading: str | None = None  # The backend that the activity loads.
    crash: str | None = None


def devices_of(driver: Driver | None) -> dict[str, tuple[Gpu, ...]]:
    return {"cpu": (), **{f"cuda:{gpu.index}": (gpu,) for gpu in (driver.gpus if driver else ())}}


def run_trial(backends: Sequence[Backend], driver: Driver | None, take_steps: bool) -> Trial:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, backends, driver, take_steps))
    child.start()
    sender.close()

    trial = Trial()
    try:
        while trial.activity and receiver.poll(_PATIENCE_SECONDS):
            trial = receiver.recv()
        ending = f"hung for {_PATIENCE_SECONDS} s"
    except EOFError:
        child.join()
        code = child.exitcode or 0
        ending = f"died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})"
    finally:
        child.kill()
        child.join()
        receiver.close()
    if trial.activity:
        trial.crash = f"Python {ending} while {trial.activity}"
    return trial


def _child(
    parent: Connection, backends: Sequence[Backend], driver: Driver | None, take_steps: bool
) -> None:
    os.dup2(2, 1)  # Whatever an import prints stays out of the report.
    logging.getLogger("fusedopt").disabled = True  # The report says all that the notice would.
    trial = Trial()
    for activity in _try_everything(trial, backends, driver, take_steps):
        trial.activity = activity
        parent.send(trial)
    trial.activity = None
    parent.send(trial)


def _try_everything(
    trial: Trial, backends: Sequence[Backend], driver: Driver | None, take_steps: bool
) -> Iterator[str]:
    """Fills in the trial, and announces each activity before it starts."""
    yield IMPORTING_TORCH
    try:
        trial.torch = read_torch(with_archs=True)
    except Exception as error:
        trial.torch_error = f"{type(error).__name__}: {error}"
        return
    if trial.torch.rocm:
        import torch

        trial.rocm_gpus = torch.cuda.device_count()

    if forced := forced_backend():
        # Forcing is the way around a backend that crashes, so the others are left alone.
        backends = [backend for backend in backends if backend.name == forced]

    for device, gpus in devices_of(driver).items():
        machine = read_machine(trial.torch, driver.cuda if driver else None, gpus)
        failures = trial.failures[device] = {}
        for backend in backends:
            if obstacle(backend, machine) is None:
                trial.loading = backend.name
                yield f"loading the backend {backend.name} for {device}"
                if failure := try_backend(backend, gpus):
                    failures[backend.name] = failure
        trial.loading = None
        if torch_obstacle(machine):
            continue
        try:
            module = load_backend(tuple(gpu.index for gpu in gpus))
        except BackendError:
            continue
        trial.cpu_isa = module.best_cpu_isa()
        try:
            trial.cpu_kernels = module.cpu_isa()
        except ValueError as error:
            trial.bad_setting = str(error)
            return
        if take_steps:
            yield f"taking a step on {device}"
            trial.steps[device] = step_failure(device)


def step_failure(device: str) -> str | None:
    """Takes a real step and compares it with torch's own, in float64 on the CPU."""
    import torch

    import fusedopt

    try:
        # An odd length reaches both the vector loop and its tail.
        start, gradient = torch.linspace(-1, 1, 10_001), torch.linspace(2, -1, 10_001)
        ours, theirs = start.to(device, copy=True), start.double()
        ours.grad, theirs.grad = gradient.to(device), gradient.double()
        if major_minor(torch.__version__) >= OLDEST_TORCH_OF_CLASSES:
            fusedopt.AdamW([ours], lr=0.1).step()
        else:
            from ..deepspeed._ops.adam import take_first_step

            take_first_step(ours, lr=0.1)
        torch.optim.AdamW([theirs], lr=0.1).step()
        difference = (ours.cpu() - theirs).abs().max().item()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if difference < 1e-5 else f"the result is off by {difference:.3g}"
