"""The formats and places of state that every kind of access has to serve, and a model for them."""

import contextlib
import ctypes

import pytest
import torch
from torch import nn

import fusedopt
from fusedopt.apex import FusedAdam, FusedLAMB
from runs import snapshot

MASTERS = {"master_weights": True}
LEAN = {**MASTERS, "master_bits": 24, "state_dtype": "int8"}
RECIPES = {
    "float32": (fusedopt.AdamW, torch.float32, {}),
    "amsgrad": (fusedopt.Adam, torch.float32, {"amsgrad": True}),
    "bf16": (fusedopt.AdamW, torch.bfloat16, {}),
    "bf16-masters": (fusedopt.AdamW, torch.bfloat16, MASTERS),
    "fp16-masters": (fusedopt.AdamW, torch.float16, MASTERS),
    "int8": (fusedopt.LAMB, torch.float32, {"state_dtype": "int8"}),
    "lean": (fusedopt.AdamW, torch.bfloat16, LEAN),
    "lean-on-host": (fusedopt.AdamW, torch.bfloat16, {**LEAN, "state_device": "cpu"}),
    "lion-on-host": (fusedopt.Lion, torch.float16, {**MASTERS, "state_device": "cpu"}),
    "adagrad": (fusedopt.Adagrad, torch.bfloat16, {**MASTERS, "initial_accumulator_value": 0.5}),
    "sgd": (fusedopt.SGD, torch.bfloat16, MASTERS),
    "sgd-dampened": (fusedopt.SGD, torch.float32, {"momentum": 0.9, "dampening": 0.5}),
    "sgd-int8": (fusedopt.SGD, torch.bfloat16, {**LEAN, "momentum": 0.9}),
    "adagrad-int8": (fusedopt.Adagrad, torch.float32, {"state_dtype": "int8"}),
    "apex-adam": (FusedAdam, torch.float16, MASTERS),
    "apex-lamb": (FusedLAMB, torch.float32, {}),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def optimizer_for(recipe, params, **more):
    kind, _, options = RECIPES[recipe]
    return kind(params, lr=1e-2, **options, **more)


def dtype_of(recipe):
    return RECIPES[recipe][1]


def is_coded(recipe):
    return RECIPES[recipe][2].get("state_dtype") == "int8"


def weight_error(recipe):
    """The most that storing a float32 weight changes it, relative to itself."""
    _, dtype, options = RECIPES[recipe]
    if not options.get("master_weights"):
        return 2**-8 if dtype == torch.bfloat16 else 0
    return 2**-16 if options.get("master_bits") == 24 else 0


class Tied(nn.Module):
    """It has a tied weight, a frozen one, and buffers of floats and of integers."""

    def __init__(self, width=24):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, width), nn.Linear(width, 11)
        self.head.weight = self.embedding.weight
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.norm = nn.BatchNorm1d(width)
        self.norm.running_mean.normal_()
        self.norm.num_batches_tracked.random_(1, 1000)

    def forward(self, tokens):
        return self.head(self.norm(self.frozen(self.embedding(tokens)))).float().square().mean()


def model_and_optimizer(recipe, device, **more):
    model = Tied().to(device, dtype_of(recipe))
    return model, optimizer_for(recipe, [p for p in model.parameters() if p.requires_grad], **more)


@contextlib.contextmanager
def refused(optimizer, cause, error=ValueError):
    before = snapshot(optimizer)
    with pytest.raises(error, match=cause):
        yield
    assert snapshot(optimizer) == before


def captured(optimizer, device, monkeypatch):
    """Takes a step and captures the next. Returns what replays that: on the CPU, a plain step."""
    optimizer.step()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        graph.replay()
        return graph.replay
    with monkeypatch.context() as patch:
        patch.setattr("fusedopt._base.step.updater.is_capturing", lambda: True)
        patch.setattr("fusedopt._base.step.updater.check_capturable", lambda _: None)
        patch.setattr("fusedopt._base.step.captures.hold_for_graph", lambda _: ctypes.c_uint32(1))
        optimizer.step()
    return optimizer.step


@contextlib.contextmanager
def taking_at_most(gpu_bytes):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    assert torch.cuda.max_memory_allocated() - before <= gpu_bytes
