"""How a step is driven: its backward passes, its clipping and its update."""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..harness.device import Device


class Schedule(NamedTuple):
    passes: int = 1  # In a step.
    max_grad_norm: float | None = None


class Step(NamedTuple):
    seconds: float
    loss: float


class Loop:
    """With no optimizer to call. Subclasses have one."""

    def __init__(self, model: nn.Module, optimizer: Any = None) -> None:
        self.model, self.optimizer = model, optimizer

    def train(self, tokens: Tensor, steps: int, passes: int, device: Device) -> list[Step]:
        done = []
        for _ in range(steps):
            device.synchronize()
            start = time.perf_counter()
            for number in range(1, passes + 1):
                loss = self.model(input_ids=tokens, labels=tokens).loss
                self.backward(loss / passes, is_last=number == passes)
            device.synchronize()
            done.append(Step(time.perf_counter() - start, loss.item()))
        return done

    def backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()


class UsualLoop(Loop):
    def __init__(self, model: nn.Module, optimizer: Any, clip_to: float | None = None) -> None:
        super().__init__(model, optimizer)
        self._clip_to = clip_to

    def backward(self, loss: Tensor, is_last: bool) -> None:
        accumulating = getattr(self.optimizer, "accumulating", nullcontext)
        with nullcontext() if is_last else accumulating():
            loss.backward()
        if is_last:
            if self._clip_to:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._clip_to)
            self.optimizer.step()
            self.optimizer.zero_grad()


class EngineLoop(Loop):
    """DeepSpeed's engine stands for the model, and counts the passes itself."""

    def backward(self, loss: Tensor, is_last: bool) -> None:
        engine: Any = self.model
        engine.backward(loss, scale_wrt_gas=False)
        engine.step()
