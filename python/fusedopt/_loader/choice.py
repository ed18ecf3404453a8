"""Which backend serves a machine, and why the others do not. Everything here is pure."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .backends import Backend
from .machine import Machine, TorchBuild, dotted, major_minor

FORCING_VARIABLE = "FUSEDOPT_BACKEND"
OLDEST_TORCH = (1, 7)  # For a backend, and so for the DeepSpeed hook.
OLDEST_TORCH_OF_CLASSES = (1, 13)

_FINAL_RELEASE = re.compile(r"\d+\.\d+\.\d+(\+(cpu|cu\d+).*)?")


@dataclass(frozen=True)
class Verdict:
    backend: Backend
    usable: bool
    reason: str | None  # Why it was passed over; None for the chosen one.


@dataclass(frozen=True)
class Choice:
    backend: Backend | None
    verdicts: tuple[Verdict, ...]  # In order of preference.


def choose(
    backends: Sequence[Backend],
    machine: Machine,
    forced: str | None = None,
    failures: Mapping[str, str] | None = None,
) -> Choice:
    """Picks the best backend that can serve the CPU and all of the machine's GPUs.

    `forced` narrows the choice to one name, but never admits a backend that cannot run.
    `failures` maps the names of backends that were tried to what went wrong.
    """
    chosen: Backend | None = None
    verdicts = []
    for backend in sorted(backends, key=lambda backend: _rank(backend, machine)):
        reason = obstacle(backend, machine) or (failures or {}).get(backend.name)
        usable = reason is None
        if usable:
            if forced and backend.name != forced:
                reason = f"{FORCING_VARIABLE} asks for {forced!r}"
            elif chosen:
                reason = f"{chosen.name} is preferred"
            else:
                chosen = backend
        verdicts.append(Verdict(backend, usable, reason))
    return Choice(chosen, tuple(verdicts))


def obstacle(backend: Backend, machine: Machine) -> str | None:
    """Says why the backend cannot serve the machine, or returns None."""
    if backend.defect:
        return backend.defect
    if backend.version != machine.fusedopt:
        return f"it belongs to fusedopt {backend.version}, and {machine.fusedopt} is installed"
    if not backend.extension_suffixes:
        return f"its native module {backend.module} is missing"
    if set(backend.extension_suffixes).isdisjoint(machine.extension_suffixes):
        built_for = backend.extension_suffixes[0].removesuffix(".so").lstrip(".")
        return f"it was built for {built_for}, and this is Python {machine.python}"
    torch = machine.torch
    if torch is None:
        return "torch cannot be imported"
    if major_minor(torch.version) < OLDEST_TORCH:
        return f"it needs torch {dotted(OLDEST_TORCH)} or later, and {torch.version} is installed"
    if backend.linked and (mismatch := _linking_obstacle(backend, torch)):
        return mismatch
    if torch.rocm and machine.gpus:
        return f"torch {torch.version} is a ROCm build, and the GPU kernels are for CUDA"
    return backend.code.obstacle(machine)


def _linking_obstacle(backend: Backend, torch: TorchBuild) -> str | None:
    built_for = backend.torch or ""
    minor = major_minor(built_for)
    if minor != major_minor(torch.version):
        return f"it was built for torch {dotted(minor)}, and {torch.version} is installed"
    if backend.cxx11_abi != torch.cxx11_abi:
        return (
            f"it was built with C++ ABI {int(bool(backend.cxx11_abi))}, "
            f"and torch {torch.version} has ABI {int(torch.cxx11_abi)}"
        )
    if backend.distribution == "fusedopt" and built_for == torch.version:
        return None  # Built from source against this very torch, whatever its origin.
    if not _FINAL_RELEASE.fullmatch(built_for):
        return f"it was built for torch {built_for} alone, and {torch.version} is installed"
    if not torch.official:
        return (
            f"it was built for PyTorch's own {dotted(minor)} wheels, and torch {torch.version} "
            "is a nightly, conda, vendor or source build"
        )
    return None


def _rank(backend: Backend, machine: Machine) -> tuple[int, ...]:
    """Orders backends, best first: the fast reader, then no wait for PTX, then torch's CUDA."""
    code = backend.code
    major, minor = major_minor(code.cuda or "0.0")
    return (
        not backend.linked,
        backend.distribution != "fusedopt",
        not all(code.is_native_on(gpu) for gpu in machine.gpus),
        machine.torch is None or code.cuda != machine.torch.cuda,
        -major,
        -minor,
    )
