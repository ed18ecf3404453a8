"""What to install on a machine. Everything here is pure, and names only wheels of the catalog."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .backends import Backend
from .catalog import Catalog, Wheel
from .choice import FORCING_VARIABLE, OLDEST_TORCH, Choice
from .device_code import DeviceCode
from .installing import install_steps, source_build_step
from .machine import Machine, TorchBuild, dotted, major_minor

# torch's builds for later toolkits leave out Pascal, and in time Volta, although nvcc has both.
_TURING = (7, 5)
_LAST_CUDA_BEFORE_TURING = (12, 6)
# The first CUDA whose torch builds have code for a family of GPUs. A pair may have it earlier.
_FIRST_CUDA_OF_FAMILY = {9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)}

# How CUDA refuses a context on a GPU that other processes fill or hold. No wheel would help.
_OCCUPIED_GPU = re.compile(r"CUDA error: (out of memory|.*busy or unavailable)")


@dataclass(frozen=True)
class Advice:
    wheel: str | None  # The best wheel for the machine, if the catalog has one.
    steps: tuple[str, ...]  # How to get there, in order.
    linked: bool = False  # Whether that wheel's linked backend will serve.


def system_obstacle(machine: Machine) -> str | None:
    if machine.system == "Linux":
        return None
    return f"fusedopt runs on Linux alone, so on {machine.system} it serves no GPU and not the CPU"


def torch_obstacle(machine: Machine) -> str | None:
    """Says why torch itself rules out the machine's GPUs, or fusedopt, or returns None."""
    torch = machine.torch
    if torch is None:
        return "torch cannot be imported"
    if major_minor(torch.version) < OLDEST_TORCH:
        return f"torch {torch.version} is too old; fusedopt needs {dotted(OLDEST_TORCH)} or later"
    code = DeviceCode(torch.cuda, torch.archs, torch.ptx)
    if torch.cuda and not torch.archs + torch.ptx:
        # The build does not list its archs, so only the driver can be held against it.
        code = replace(code, archs=tuple(gpu.arch for gpu in machine.gpus))
    # Builds for Arm servers do run on some Tegra boards, so there only a real step can tell.
    doubtful = (gpu for gpu in machine.gpus if gpu.is_tegra and torch.cuda)
    code = replace(code, archs=(*code.archs, *(gpu.arch for gpu in doubtful)))
    reason = code.obstacle(machine)
    return reason and f"torch {torch.version} cannot use the GPU: {reason}"


def advise(
    machine: Machine,
    catalog: Catalog,
    installed: Sequence[Backend] = (),
    *,
    with_base: bool = False,
) -> Advice:
    """Names the best wheel for the machine, and the torch to install first if one is needed."""
    if system_obstacle(machine):
        elsewhere = "under WSL 2" if machine.system == "Windows" else "on a Linux machine"
        return Advice(None, (f"use torch.optim here, or install fusedopt {elsewhere}",))
    if catalog.defect:
        return Advice(None, (f"reinstall fusedopt, which cannot name a wheel: {catalog.defect}",))
    torch = machine.torch
    if torch is None or torch_obstacle(machine):
        return _advise_another_torch(machine, catalog)

    def preference(wheel: Wheel) -> tuple[object, ...]:
        # A pair's portable backend serves any torch, where the toolkit of `fusedopt` does not suit.
        return (
            _has_machine_code(wheel, machine, torch),
            _links_with(wheel, torch),
            not wheel.torch,
            wheel.cuda == torch.cuda,
            wheel.default,
            *(major_minor(version) for version in (wheel.cuda, wheel.torch) if version),
        )

    wheels = [wheel for wheel in catalog.bases + catalog.pairs if _suits(wheel, machine)]
    if not wheels:
        return _advise_without_wheel(machine, catalog)
    best = max(wheels, key=preference)
    again = any(backend.distribution == best.name for backend in installed)
    steps = install_steps(best, machine, catalog, again=again, with_base=with_base)
    return Advice(best.name, steps, _links_with(best, torch))


def fix_for(
    choice: Choice, machine: Machine, catalog: Catalog, forced: str | None
) -> tuple[str, ...]:
    """Lists the steps that give the machine a backend, where the choice found none."""
    usable = [verdict.backend.name for verdict in choice.verdicts if verdict.usable]
    if forced and usable:
        return (f"unset {FORCING_VARIABLE}, or set it to one of: {', '.join(usable)}",)
    if any(_OCCUPIED_GPU.search(verdict.reason or "") for verdict in choice.verdicts):
        return ("free the GPU (nvidia-smi lists its users), or hide it with CUDA_VISIBLE_DEVICES",)
    installed = [verdict.backend for verdict in choice.verdicts]
    steps = advise(machine, catalog, installed).steps
    return (*steps, f"unset {FORCING_VARIABLE}") if forced else steps


def _suits(wheel: Wheel, machine: Machine) -> bool:
    return (
        machine.python in wheel.pythons
        and machine.glibc is not None
        and major_minor(machine.glibc) >= major_minor(wheel.glibc)
        and wheel.serves_gpus(machine)
    )


def _has_machine_code(wheel: Wheel, machine: Machine, torch: TorchBuild) -> bool:
    """For the GPUs in sight or, as on a login node, for those that this torch may be meant for."""
    if machine.gpus or not torch.cuda:
        return all(wheel.code.is_native_on(gpu) for gpu in machine.gpus)
    ours, theirs = major_minor(wheel.code.cuda or "0.0"), major_minor(torch.cuda)
    if not wheel.torch:  # `fusedopt` has the most GPUs, so only the driver is in question.
        return ours[0] <= theirs[0]
    # Within a major version, later toolkits only add GPUs, and they run on the same drivers.
    return ours[0] == theirs[0] and ours >= theirs


def _links_with(pair: Wheel, torch: TorchBuild) -> bool:
    return (
        torch.official
        and bool(pair.torch)
        and major_minor(pair.torch) == major_minor(torch.version)
        and pair.cxx11_abi == torch.cxx11_abi
    )


def _torch_build_runs(pair: Wheel, machine: Machine) -> bool:
    """Whether PyTorch's own build of this pair has machine code for the GPUs."""
    cuda = major_minor(pair.cuda)
    return all(
        pair.code.is_native_on(gpu)
        and (gpu.capability >= _TURING or cuda <= _LAST_CUDA_BEFORE_TURING)
        and cuda >= _FIRST_CUDA_OF_FAMILY.get(gpu.capability[0], cuda)
        for gpu in machine.gpus
    )


def _advise_another_torch(machine: Machine, catalog: Catalog) -> Advice:
    torch = machine.torch
    version = torch.version if torch else machine.broken_torch
    current = major_minor(version) if version else None

    def is_installed(pair: Wheel) -> bool:
        return torch is not None and _links_with(pair, torch) and pair.cuda == torch.cuda

    def preference(pair: Wheel) -> tuple[object, ...]:
        minor = major_minor(pair.torch)
        return minor == current, minor, pair.default, major_minor(pair.cuda)

    builds = [p for p in catalog.pairs if _torch_build_runs(p, machine) and not is_installed(p)]
    candidates = [p for p in builds if _suits(p, machine)]
    if not candidates:
        first = f"install a build of torch, {dotted(OLDEST_TORCH)} or later, that runs here"
        if others := [p for p in builds if _suits(p, replace(machine, python=p.pythons[-1]))]:
            pair = max(others, key=preference)
            first += f", such as {pair.torch} with CUDA {pair.cuda} on Python {pair.pythons[-1]}"
        if wheels := [w for w in catalog.bases + catalog.pairs if _suits(w, machine)]:
            return Advice(wheels[0].name, (first,))
        return Advice(None, (first, *_advise_without_wheel(machine, catalog).steps))

    # In words, not as a command: other packages may need the torch that is there.
    pair = max(candidates, key=preference)
    first = (
        f"install torch {pair.torch} for CUDA {pair.cuda} as PyTorch's site shows, "
        "in a new environment if other packages depend on this one"
    )
    steps = install_steps(pair, machine, catalog, with_base=True)
    return Advice(pair.name, (first, *steps), linked=True)


def _advise_without_wheel(machine: Machine, catalog: Catalog) -> Advice:
    tegra = [gpu for gpu in machine.gpus if gpu.is_tegra]
    if tegra and not any(pair.serves_gpus(machine) for pair in catalog.pairs):
        cause = f"no wheel has a CUDA runtime for {tegra[0]} with this JetPack"
        tools = "put JetPack's own nvcc, 11.8 or later, on the PATH"
        return Advice(None, (f"{cause}, so {tools}; then {source_build_step(machine)}",))
    for base in catalog.bases if machine.gpus else ():
        if _suits(base, replace(machine, driver_cuda=None)):
            wanted = f"one for CUDA {base.code.cuda} ({base.driver} at least)"
            until_then = f"until then {base.name} serves only the CPU, as in DeepSpeed's offload"
            return Advice(None, (f"update the NVIDIA driver to {wanted}; {until_then}",))
        if _suits(base, replace(machine, ptx_jit=True)):
            return Advice(None, ("unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT",))
    platform = (
        f"Python {machine.python} on {machine.processor} with glibc {machine.glibc or 'absent'}"
    )
    gpus = "".join(f" and {gpu}" for gpu in machine.gpus)
    return Advice(None, (f"no wheel suits {platform}{gpus}; {source_build_step(machine)}",))
