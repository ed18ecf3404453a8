"""The report, as `--json` prints it."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from .._cpu import cpu_name
from .._loader.advice import advise, system_obstacle, torch_obstacle
from .._loader.choice import Verdict
from .._loader.machine import Gpu
from ..deepspeed import status as deepspeed_status
from ..transformers import status as transformers_status
from .findings import Findings
from .problems import device_problem, general_problems
from .trial import devices_of

Report = dict[str, Any]


def build_report(findings: Findings) -> Report:
    machine, trial, driver = findings.machine, findings.trial, findings.driver
    # No optimizer will ever meet a GPU that torch cannot use.
    gpus = tuple(gpu for gpu in machine.gpus if not torch_obstacle(findings.narrowed((gpu,))))
    choice = findings.choice(gpus)
    verdicts = choice.verdicts
    if trial.crash:
        # The loader would not get past the crash, so nothing can be said to be in use.
        verdicts = tuple(
            replace(v, reason=v.reason or "the trial did not finish") for v in verdicts
        )
    backends = [_describe_backend(verdict) for verdict in verdicts]

    unserved_system = system_obstacle(machine)
    problems = general_problems(findings, choice)
    diagnose = machine.torch is not None and not unserved_system
    devices = []
    for device, its_gpus in devices_of(driver).items():
        problem = device_problem(findings, device, its_gpus) if diagnose else None
        problems += [problem] if problem else []
        served = not (problem or unserved_system or trial.crash or trial.bad_setting)
        devices.append(_describe_device(findings, device, its_gpus, served))

    return {
        "version": machine.fusedopt,
        "ok": not problems,
        "backend": next((backend for backend in backends if backend["reason"] is None), None),
        "backends": backends,
        "system": machine.system,
        "processor": machine.processor,
        "python": machine.python,
        "glibc": machine.glibc,
        "torch": machine.torch and asdict(machine.torch),
        "driver": driver and {"cuda": driver.cuda, "error": driver.error},
        "cpu": {"name": cpu_name(), "isa": trial.cpu_isa, "kernels": trial.cpu_kernels},
        "devices": devices,
        "wheel": _describe_wheel(findings, gpus or machine.gpus),
        "deepspeed": asdict(deepspeed_status()),
        "transformers": asdict(transformers_status()),
        "problems": [asdict(problem) for problem in problems],
    }


def _describe_backend(verdict: Verdict) -> Report:
    backend = verdict.backend
    return {
        "name": backend.name,
        "binding": backend.binding,
        "distribution": backend.distribution,
        "version": backend.version,
        **asdict(backend.code),
        "compiler": backend.compiler,
        "torch": backend.torch,
        "cxx11_abi": backend.cxx11_abi,
        "usable": verdict.usable,
        "reason": verdict.reason,
    }


def _describe_device(
    findings: Findings, device: str, gpus: tuple[Gpu, ...], served: bool
) -> Report:
    backend = findings.choice(gpus).backend if served else None
    steps = findings.trial.steps
    code = None
    if backend and gpus:
        code = "machine code" if backend.code.is_native_on(gpus[0]) else "PTX"
    return {
        "device": device,
        "name": gpus[0].name if gpus else cpu_name(),
        "arch": gpus[0].arch if gpus else findings.trial.cpu_isa,
        "backend": backend and backend.name,
        "code": code,
        "step": None if device not in steps else "failed" if steps[device] else "passed",
    }


def _describe_wheel(findings: Findings, gpus: tuple[Gpu, ...]) -> Report:
    """Names the best wheel, with the steps to it only where they would gain something."""
    machine = findings.narrowed(gpus)
    advice = advise(machine, findings.catalog, findings.backends)
    usable = [verdict.backend for verdict in findings.choice(gpus).verdicts if verdict.usable]
    as_good = any(backend.linked or not advice.linked for backend in usable)
    steps = () if as_good and not torch_obstacle(machine) else advice.steps
    return {"name": advice.wheel, "steps": steps}
