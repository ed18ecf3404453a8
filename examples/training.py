"""An ordinary training loop, with clocks."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from gpt import GPT
from recipes import Recipe
from torch import Tensor


def batches(
    text: str, size: int, length: int, device: torch.device, seed: int = 0
) -> Iterator[Tensor]:
    """Yields random excerpts of the text without end. A token is a byte."""
    tokens = torch.tensor(list(text.encode()), device=device)
    excerpts = tokens.unfold(0, length, 1)
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield excerpts[torch.randint(len(excerpts), (size,), generator=generator).to(device)]


class Run:
    """Trains a model with one recipe, and records each step's loss and times."""

    def __init__(
        self, model: GPT, recipe: Recipe, lr: float, steps: int, max_grad_norm: float | None
    ) -> None:
        self.model = model.to(recipe.dtype)
        self.params = [param for param in model.parameters() if param.requires_grad]
        self.recipe = recipe
        self.max_grad_norm = max_grad_norm
        self.device = self.params[0].device
        self.autocast = (
            self.device.type == "cuda"
            and recipe.dtype == torch.float32
            and torch.cuda.get_device_capability(self.device) >= (8, 0)
        )

        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.params if p.dim() > 1], "weight_decay": 0.1},
            {"params": [p for p in self.params if p.dim() == 1], "weight_decay": 0.0},
        ]
        options: dict[str, Any] = {"lr": recipe.lr or lr, "betas": (0.9, 0.95)}
        if recipe.clips_itself:
            options["max_grad_norm"] = max_grad_norm
        trained = model if recipe.takes_the_model else [each for each in groups if each["params"]]
        self.optimizer = recipe.optimizer(trained, **options)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: _warm_up_and_decay(step, steps)
        )

        self.losses: list[float] = []
        self.step_ms: list[float] = []
        self.optimizer_ms: list[float] = []

    def loss(self, batch: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16) if self.autocast else nullcontext():
            loss: Tensor = self.model(batch)
        return loss

    def step(self, batch: Tensor) -> None:
        start = time.perf_counter()
        loss = self.loss(batch)
        loss.backward()
        read_optimizer_ms = _timed(self._update, self.device)
        self.schedule.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # Waits for the device.
        self.step_ms.append(1e3 * (time.perf_counter() - start))
        self.optimizer_ms.append(read_optimizer_ms())

    def _update(self) -> None:
        if self.max_grad_norm and not self.recipe.clips_itself:
            torch.nn.utils.clip_grad_norm_(self.params, self.max_grad_norm)
        self.optimizer.step()


def _warm_up_and_decay(step: int, steps: int) -> float:
    warm_up = min(1.0, (step + 1) / (0.1 * steps))
    return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def _timed(call: Callable[[], None], device: torch.device) -> Callable[[], float]:
    """Makes the call without waiting for the device. Read the milliseconds once it is idle."""
    if device.type == "cuda":
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before.record()
        call()
        after.record()
        return lambda: float(before.elapsed_time(after))
    start = time.perf_counter()
    call()
    elapsed = 1e3 * (time.perf_counter() - start)
    return lambda: elapsed
