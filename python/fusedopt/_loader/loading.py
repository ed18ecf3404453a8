"""Imports the chosen backend, or explains why there is none."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from types import ModuleType

from .advice import advise, fix_for, system_obstacle
from .backends import Backend, find_backends
from .catalog import read_catalog
from .choice import FORCING_VARIABLE, Choice, choose
from .machine import Gpu, Machine, read_driver, read_machine, read_torch

_log = logging.getLogger("fusedopt")
_noticed = False


class BackendError(RuntimeError):
    """No installed backend can run here. The message gives the cause and the fix."""

    __module__ = "fusedopt"


@functools.cache
def load_backend(gpus: tuple[int, ...]) -> ModuleType:
    """Returns the native module that serves the CPU and the GPUs with these torch indices.

    With no GPUs it leaves the driver alone, so that the process can still fork.
    """
    machine = _machine_with(gpus)
    backends = find_backends()
    forced = forced_backend()
    failures: dict[str, str] = {}
    while (choice := choose(backends, machine, forced, failures)).backend:
        if failure := try_backend(choice.backend, machine.gpus):
            failures[choice.backend.name] = failure
            continue
        if not forced:
            _notice_slower_backend(choice.backend, choice, machine)
        return importlib.import_module(choice.backend.module)
    raise BackendError(_explain(choice, machine, forced))


def name_of(module: ModuleType) -> str:
    """Returns the name of a loaded backend, as FUSEDOPT_BACKEND spells it."""
    return next(backend.name for backend in find_backends() if backend.module == module.__name__)


def forced_backend() -> str | None:
    return os.environ.get(FORCING_VARIABLE, "").strip().lower() or None


def try_backend(backend: Backend, gpus: tuple[Gpu, ...]) -> str | None:
    """Imports the backend and asks CUDA whether its kernels run. Returns what went wrong."""
    try:
        module = importlib.import_module(backend.module)
    except Exception as error:  # A module's initialization can raise anything.
        return f"it failed to import ({type(error).__name__}: {error})"
    for gpu in gpus:
        if failure := module.probe_gpu(gpu.index):
            baked_in = ", ".join(backend.code.archs + backend.code.ptx)
            return f"CUDA refused its kernels ({baked_in}) on {gpu}: {failure}"
    return None


def cause_of(choice: Choice, forced: str | None) -> list[str]:
    """Lists the reasons that left a choice without a backend."""
    if not choice.verdicts:
        return ["no backend is installed; a source tree has none until it is built"]
    named = [verdict for verdict in choice.verdicts if verdict.backend.name == forced]
    if forced and not named:
        return [f"{FORCING_VARIABLE} asks for {forced!r}, which is not installed"]
    return [f"{verdict.backend.name}: {verdict.reason}" for verdict in named or choice.verdicts]


def _machine_with(indices: tuple[int, ...]) -> Machine:
    torch = read_torch(with_archs=bool(indices))
    machine = read_machine(torch)
    if reason := system_obstacle(machine):
        raise BackendError(f"{reason}.\nFix: {advise(machine, read_catalog()).steps[0]}.")
    if not indices:
        return machine
    if torch.rocm:
        raise BackendError(
            f"torch {torch.version} is a ROCm build, and fusedopt's GPU kernels are for CUDA.\n"
            "Fix: use torch.optim for parameters on an AMD GPU. Those on the CPU are served."
        )
    driver = read_driver()
    if driver is None or not all(0 <= index < len(driver.gpus) for index in indices):
        found = driver and (driver.error or f"it reports {len(driver.gpus)} GPUs")
        raise BackendError(
            f"The NVIDIA driver does not offer GPU {', '.join(map(str, indices))}: "
            f"{found or 'libcuda.so.1 cannot be loaded'}.\n"
            "Fix: check that nvidia-smi lists the GPU, and check CUDA_VISIBLE_DEVICES."
        )
    return read_machine(torch, driver.cuda, tuple(driver.gpus[index] for index in indices))


def _explain(choice: Choice, machine: Machine, forced: str | None) -> str:
    devices = " and ".join(map(str, machine.gpus)) or "the CPU"
    return "\n".join(
        [
            f"No fusedopt backend can run on {devices}.",
            *(f"  {cause}" for cause in cause_of(choice, forced)),
            "Fix:",
            *(f"  {step}" for step in fix_for(choice, machine, read_catalog(), forced)),
            "For the full picture, run: python -m fusedopt.info",
        ]
    )


def _notice_slower_backend(chosen: Backend, choice: Choice, machine: Machine) -> None:
    """Logs, once in a process, that a linked backend is installed but does not serve."""
    global _noticed
    passed_over = [verdict for verdict in choice.verdicts if verdict.backend.linked]
    if chosen.linked or not passed_over or _noticed:
        return
    _noticed = True
    advice = advise(machine, read_catalog(), [verdict.backend for verdict in choice.verdicts])
    _log.warning(
        "fusedopt: using the backend %s, which is slower on many small tensors. %s.%s",
        chosen.name,
        "; ".join(f"Passed over {v.backend.name}: {v.reason}" for v in passed_over),
        f" For a linked backend: {'; then '.join(advice.steps)}" if advice.linked else "",
    )
