import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

import fusedopt


@pytest.fixture(autouse=True)
def reset_accelerate():
    """Its settings are the process's. This runs after each test, which may also call it."""

    def reset():
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves it behind.
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
            state.GradientState._reset_state()

    yield reset
    reset()


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports one of examples/, or skips the test if its framework is not installed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)

    def load(name, needs):
        pytest.importorskip(needs, reason="needs the packages in requirements/frameworks.txt")
        return importlib.import_module(name)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The models are too small for more.
    yield load
    torch.set_num_threads(threads)


@pytest.fixture
def switch_to_torch(monkeypatch):
    """After a call, `fusedopt.AdamW` is torch's, with torch's clipping before each step."""

    class ClippedAdamW(torch.optim.AdamW):
        def __init__(self, params, max_grad_norm=torch.inf, amp_scaling=None, **options):
            super().__init__(params, **options)
            self.max_grad_norm = max_grad_norm

        def step(self, closure=None):
            loss = closure and closure()
            params = [param for group in self.param_groups for param in group["params"]]
            torch.nn.utils.clip_grad_norm_(params, self.max_grad_norm)
            super().step()
            return loss

    return lambda: monkeypatch.setattr(fusedopt, "AdamW", ClippedAdamW)


@pytest.fixture
def named_trainer(example, device, reset_accelerate):
    """Makes the example's Trainer on the test's device, with a small batch, logging every step."""
    script = example("with_trainer", needs="transformers")

    def make(optim, folder="output", steps=4, dtype=torch.float32, **settings):
        reset_accelerate()
        usual = {"use_cpu": device == "cpu", "per_device_train_batch_size": 2, "logging_steps": 1}
        trainer = script.make_trainer(folder, steps, optim=optim, report_to=[], **usual | settings)
        trainer.model.to(dtype)
        return trainer

    return make
