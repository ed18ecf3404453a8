"""Measures one recipe on one model, at each size of batch."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..._host import available_bytes
from ..harness.command import describe_error
from ..harness.device import Device
from ..step.moments import state_bytes
from . import resident
from .loops import Loop, Schedule, Step
from .models import MODELS, Batch, make_model
from .recipes import BARE, Recipe
from .trainer import trainer_obstacle

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Result:
    model: str
    batch: str
    recipe: str
    package: str
    status: str = "ok"  # Or "skipped" or "failed", with a reason.
    reason: str | None = None
    ms: float | None = None  # Of a pass, with its share of the step.
    gpu_bytes: int | None = None  # The peak of what torch has allocated.
    gpu_reserved_bytes: int | None = None  # The peak with torch's cache, which a cap applies to.
    host_bytes: int | None = None  # The process's resident peak.
    host_bytes_before: int | None = None  # Resident before the model and the optimizer were made.
    state_bytes: int | None = None
    losses: list[float] = field(default_factory=list)  # On one batch, before each step.


@dataclass(frozen=True)
class Bench:
    device: Device
    batches: Sequence[Batch]
    steps: int
    gpu_cap_bytes: float = float("inf")
    schedule: Schedule = field(default_factory=Schedule)
    resume_in: Path | None = None  # A folder through which to save and resume after the first step.

    def measure(self, model: str, recipe: Recipe) -> list[Result]:
        """All recipes share this process, so each starts with the last one's memory handed back."""
        results = [Result(model, str(batch), recipe.name, recipe.package) for batch in self.batches]
        self.device.release_cache()
        if reason := self._obstacle(MODELS[model].parameters, recipe):
            return [replace(result, status="skipped", reason=reason) for result in results]

        before = resident.resident_bytes() if resident.reset_peak() else None
        self.device.reset_peak_bytes()
        run = _Run(model, recipe, self.device, self.schedule)
        for index, batch in enumerate(self.batches):
            try:
                results[index] = self._train(run, batch, results[index], before)
            except Exception as error:  # One recipe's trouble must not cost the other results.
                results[index] = replace(results[index], **_verdict(error))
                run.close()
            self.device.release_cache()
            self.device.reset_peak_bytes()
        run.close()
        return results

    def _obstacle(self, parameters: int, recipe: Recipe) -> str | None:
        if self.schedule.passes > 1 and not recipe.can_accumulate:
            return "it cannot accumulate"
        if self.schedule.max_grad_norm and not recipe.can_clip:
            return "it cannot clip"
        if recipe.needs_trainer and (reason := trainer_obstacle(self.device)):
            return reason
        if self.device.torch.type == "cuda":
            room = min(self.device.free_bytes(), self.gpu_cap_bytes)
            needs = [
                ("GPU", recipe.gpu_bytes, room),
                ("host", recipe.host_bytes, available_bytes()),
            ]
        elif recipe.needs_gpu:
            return "it needs a GPU"
        else:
            needs = [("host", recipe.gpu_bytes + recipe.host_bytes, available_bytes())]
        for kind, each, free in needs:
            if (needed := each * parameters) > free:
                return f"needs {needed / 1e9:.1f} GB of {kind} memory, and has {free / 1e9:.1f}"
        return None

    def _train(self, run: _Run, batch: Batch, result: Result, before: int | None) -> Result:
        tokens = batch.tokens(run.shape, self.device.torch)
        steps = []
        if self.resume_in and run.recipe.package == "fusedopt":
            steps = run.train(tokens, 1)
            run.save_and_resume(self.resume_in)
        steps += run.train(tokens, WARM_UP_STEPS + self.steps - len(steps))
        seconds, losses = [step.seconds for step in steps], [step.loss for step in steps]

        on_gpu = self.device.torch.type == "cuda"
        result = replace(
            result,
            ms=1e3 * statistics.median(seconds[WARM_UP_STEPS:]) / self.schedule.passes,
            gpu_bytes=torch.cuda.max_memory_allocated() if on_gpu else None,
            gpu_reserved_bytes=torch.cuda.max_memory_reserved() if on_gpu else None,
            host_bytes=None if before is None else resident.peak_bytes(),
            host_bytes_before=before,
            state_bytes=sum(state_bytes(run.loop.optimizer, kind) for kind in ("cpu", "cuda"))
            or None,
            losses=losses,
        )
        if run.recipe is BARE or losses[-1] < losses[0]:
            return result
        return replace(result, status="failed", reason="the loss did not fall")


class _Run:
    """A model and its optimizer, made on first use."""

    def __init__(self, model: str, recipe: Recipe, device: Device, schedule: Schedule) -> None:
        self.shape, self.recipe, self.device = MODELS[model], recipe, device
        self._schedule = schedule
        self._loop: Loop | None = None

    @property
    def loop(self) -> Loop:
        if self._loop is None:
            model = make_model(self.shape, self.device.torch)
            self._loop = self.recipe.attach(model, self._schedule)
        return self._loop

    def train(self, tokens: torch.Tensor, steps: int) -> list[Step]:
        return self.loop.train(tokens, steps, self._schedule.passes, self.device)

    def save_and_resume(self, folder: Path) -> None:
        """Into a new model and optimizer, once the old ones are gone."""
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            file = Path(scratch, "checkpoint.pt")
            torch.save([self.loop.model.state_dict(), self.loop.optimizer.state_dict()], file)
            self.close()
            self.device.release_cache()
            weights, state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
            self.loop.model.load_state_dict(weights)
            self.loop.optimizer.load_state_dict(state)

    def close(self) -> None:
        self.device.synchronize()
        # torchao's hooks tie its optimizer to the parameters, and it offers no way to remove them.
        for param in self._loop.model.parameters() if self._loop else ():
            (param._post_accumulate_grad_hooks or {}).clear()
        self._loop = None


def _verdict(error: Exception) -> dict[str, Any]:
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return {"status": "skipped", "reason": "out of GPU memory"}
    return {"status": "failed", "reason": describe_error(error)}
