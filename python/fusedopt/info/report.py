"""Turns what was found into verdicts, problems and fixes. The report is what `--json` prints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from typing import Any

from .._cpu import cpu_name
from .._loader.advice import advise, fix_for, system_obstacle, torch_obstacle
from .._loader.backends import Backend, find_backends
from .._loader.catalog import Catalog, read_catalog
from .._loader.choice import FORCING_VARIABLE, Choice, Verdict, choose
from .._loader.loading import cause_of, forced_backend
from .._loader.machine import Driver, Gpu, Machine, dotted, major_minor, read_driver, read_machine
from ..deepspeed import status as deepspeed_status
from .trial import IMPORTING_TORCH, Trial, devices_of, run_trial

Report = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    summary: str
    cause: Sequence[str]
    fix: Sequence[str]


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
    except (
        metadata.PackageNotFoundError,
        OSError,
        TypeError,
        ValueError,
    ):  # Or its metadata is damaged.
        return None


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
    problems = _general_problems(findings, choice)
    diagnose = machine.torch is not None and not unserved_system
    devices = []
    for device, its_gpus in devices_of(driver).items():
        problem = _device_problem(findings, device, its_gpus) if diagnose else None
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


def _general_problems(findings: Findings, choice: Choice) -> list[Problem]:
    trial, driver = findings.trial, findings.driver
    if reason := system_obstacle(findings.machine):
        steps = advise(findings.machine, findings.catalog).steps
        return [Problem(f"{findings.machine.system} is not served", [reason], steps)]
    problems = []
    if defect := findings.catalog.defect:
        problems.append(Problem("The installation is damaged", [defect], ["reinstall fusedopt"]))
    if trial.bad_setting:
        problems.append(Problem("A setting is wrong", [trial.bad_setting], ["correct or unset it"]))
    if trial.torch_error or trial.activity == IMPORTING_TORCH:
        fix = advise(findings.machine, findings.catalog).steps
        problems.append(
            Problem("torch cannot be imported", [trial.torch_error or trial.crash or ""], fix)
        )
    elif trial.crash:
        fix = ("reinstall torch and the fusedopt wheels; if it happens again, report this output",)
        if trial.loading and choice.backend:
            fix += (f"until then, set {FORCING_VARIABLE}={choice.backend.name}",)
        problems.append(Problem("The trial run did not finish", [trial.crash], fix))
    if driver and driver.error:
        fix = ("check that nvidia-smi works; after an update of the driver, reboot",)
        problems.append(Problem("The NVIDIA driver does not start", [driver.error], fix))
    if trial.rocm_gpus:
        cause = ["torch is a ROCm build, and fusedopt's GPU kernels are for CUDA"]
        fix = ("use torch.optim on them; parameters on the CPU are served",)
        problems.append(Problem("AMD GPUs cannot be served", cause, fix))
    return problems


def _device_problem(findings: Findings, device: str, gpus: tuple[Gpu, ...]) -> Problem | None:
    machine, choice = findings.narrowed(gpus), findings.choice(gpus)
    summary = f"{gpus[0] if gpus else 'The CPU'} cannot be served"
    cause = [] if choice.backend else cause_of(choice, findings.forced)
    if reason := torch_obstacle(machine):
        return Problem(summary, [reason, *cause], advise(machine, findings.catalog).steps)
    if cause:
        return Problem(summary, cause, fix_for(choice, machine, findings.catalog, findings.forced))
    if failure := findings.trial.steps.get(device):
        fix = "check that torch alone can compute on this device; if it can, report this output"
        return Problem(summary, [f"a real step failed: {failure}"], [fix])
    return None
