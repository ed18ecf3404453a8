"""What is wrong with a machine, each with its cause and its fix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .._loader.advice import advise, fix_for, system_obstacle, torch_obstacle
from .._loader.choice import FORCING_VARIABLE, Choice
from .._loader.loading import cause_of
from .._loader.machine import Gpu
from .findings import Findings
from .trial import IMPORTING_TORCH


@dataclass(frozen=True)
class Problem:
    summary: str
    cause: Sequence[str]
    fix: Sequence[str]


def general_problems(findings: Findings, choice: Choice) -> list[Problem]:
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


def device_problem(findings: Findings, device: str, gpus: tuple[Gpu, ...]) -> Problem | None:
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
