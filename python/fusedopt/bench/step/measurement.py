"""Measures one contender on one step of one workload."""

from __future__ import annotations

import gc
import math
from dataclasses import dataclass, replace

import torch

from ..harness.command import describe_error
from ..harness.device import Device
from ..harness.timing import WARM_UP_CALLS, Pause, host_seconds, wall_seconds
from .check import WrongResult, take_checked_step
from .contenders import Contender
from .model import Model
from .moments import state_bytes
from .steps import Step
from .workloads import Workload

_HEADROOM_BYTES = 1 << 30
_DECODING_BYTES = 32  # Per element of one tensor, for the check of 8-bit moments.


@dataclass(frozen=True)
class Case:
    workload: Workload
    step: Step
    contender: Contender
    gradients: str = "fixed"
    groups: str = "one"  # Or "each": a group for each tensor.


@dataclass(frozen=True)
class Result:
    workload: str
    step: str
    optimizer: str
    gradients: str
    floor_ms: float
    status: str = "ok"  # Or "skipped" or "failed", with a reason and no figures.
    reason: str | None = None
    ms: float | None = None
    ratio: float | None = None
    host_ms: float | None = None
    extra_bytes: int | None = None
    groups: str = "one"


def measure(case: Case, device: Device, bandwidth: float) -> Result:
    workload, step, contender = case.workload, case.step, case.contender
    floor_ms = 1e3 * workload.parameters * step.bytes_moved / bandwidth
    names = (workload.name, step.name, contender.name)
    result = Result(*names, case.gradients, floor_ms, groups=case.groups)

    gc.collect()  # Optimizers hold reference cycles, and with them the last case's tensors.
    needed = workload.parameters * (step.bytes_held + contender.scratch_bytes) + _HEADROOM_BYTES
    if step.coded:
        needed += _DECODING_BYTES * max(map(math.prod, workload.shapes))
    if needed > (free := device.free_bytes()):
        reason = f"needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
        return replace(result, status="skipped", reason=reason)
    try:
        return _check_and_time(case, device, result)
    except torch.cuda.OutOfMemoryError:
        return replace(result, status="skipped", reason="out of memory")
    except WrongResult as error:
        return replace(result, status="failed", reason=f"wrong result: {error}")
    except Exception as error:  # A peer that cannot compile must not cost the other results.
        return replace(result, status="failed", reason=describe_error(error))


def _check_and_time(case: Case, device: Device, result: Result) -> Result:
    step, contender = case.step, case.contender
    moving = case.gradients == "moving"
    model = Model(case.workload, step.dtype, device.torch, moving)
    device.reset_peak_bytes()
    model_bytes = device.peak_bytes()

    groups = [{"params": [param]} for param in model.params]
    optimizer = contender.build(groups if case.groups == "each" else model.params, step)
    take_step = contender.step_function(optimizer, step)
    for _ in range(WARM_UP_CALLS - 1):
        take_step()
        model.move_gradients()
    take_checked_step(
        take_step,
        optimizer,
        step,
        WARM_UP_CALLS,
        contender.corrects_moments,
        contender.read_moments,
    )

    pause = Pause.around(model.move_gradients, device) if moving else None
    device.reset_peak_bytes()
    ms = 1e3 * wall_seconds(take_step, device, pause)
    result = replace(result, ms=ms, ratio=ms / result.floor_ms)

    peak_bytes = device.peak_bytes()
    if peak_bytes is None or model_bytes is None:
        return result  # On the CPU, where the host's time is the step's, too.
    return replace(
        result,
        host_ms=1e3 * host_seconds(take_step, device, pause),
        extra_bytes=peak_bytes - model_bytes - state_bytes(optimizer, device.torch.type),
    )
