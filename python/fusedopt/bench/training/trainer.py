"""Has Hugging Face's Trainer run the steps, with one of fusedopt's names as its `optim`."""

from __future__ import annotations

import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import fusedopt

from ..harness.device import Device
from .loops import Loop, Schedule, Step


def trainer_obstacle(device: Device) -> str | None:
    if not find_spec("accelerate"):
        return "it needs accelerate"
    if device.torch.type == "cuda" and torch.cuda.device_count() > 1:
        return "the Trainer would take every GPU; choose one with CUDA_VISIBLE_DEVICES"
    return None


class TrainerLoop(Loop):
    """Like the other loops it has no autocast, since the weights are bf16 already."""

    def __init__(self, model: nn.Module, schedule: Schedule, optim: str, lr: float) -> None:
        fusedopt.transformers.enable()
        super().__init__(model)
        self._settings = {
            "optim": optim,
            "learning_rate": lr,
            "weight_decay": 0.01,  # AdamW's default, which the other loops have.
            "max_grad_norm": schedule.max_grad_norm or 0.0,
            "lr_scheduler_type": "constant",
            "use_cpu": next(model.parameters()).is_cpu,
            "per_device_train_batch_size": 1,  # The collator puts the whole batch in its place.
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        with tempfile.TemporaryDirectory() as folder:  # A resume needs an optimizer to load into.
            self.optimizer = self._trainer(folder).create_optimizer()

    def train(self, tokens: Tensor, steps: int, passes: int, device: Device) -> list[Step]:
        """A step lasts from the end of the one before, so it includes loading data and logging."""
        ends = []

        def note_the_time(*_: object, **__: object) -> None:
            device.synchronize()
            ends.append(time.perf_counter())

        class Clock(import_module("transformers").TrainerCallback):  # type: ignore[misc]
            on_epoch_begin = on_step_end = note_the_time

        batch = dict.fromkeys(["input_ids", "labels"], tokens.cpu())
        with tempfile.TemporaryDirectory() as folder:
            trainer = self._trainer(folder, max_steps=steps, gradient_accumulation_steps=passes)
            trainer.train_dataset = [{}] * (passes * steps)
            trainer.data_collator = lambda _: batch
            trainer.add_callback(Clock)
            trainer.train()
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        return [Step(end - start, loss) for start, end, loss in zip(ends, ends[1:], losses)]

    def _trainer(self, folder: str, **settings: Any) -> Any:
        transformers = import_module("transformers")
        arguments = transformers.TrainingArguments(folder, **self._settings, **settings)
        trainer = transformers.Trainer(self.model, arguments, optimizers=(self.optimizer, None))
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer
