"""Trains a small model with DeepSpeed before 0.8, with its optimizer and then with torch's.

It knows nothing of fusedopt. Those engines run only on a GPU, so with the argument "cpu" their
calls into torch.cuda are pointed at the host. The other arguments are names of setups.
"""

import argparse
import contextlib
import json
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import deepspeed
import torch
from torch import nn

OPTIONS = {"lr": 0.01, "weight_decay": 0.1}
SETUPS = {
    "adam": ("Adam", False, {"stage": 0}),
    "adam-fp16": ("Adam", True, {"stage": 0}),
    "adam-zero2": ("Adam", True, {"stage": 2}),
    "adam-zero2-offload": ("Adam", True, {"stage": 2, "cpu_offload": True}),
    "lamb": ("Lamb", False, {"stage": 0}),
    "lamb-fp16": ("Lamb", True, {"stage": 0}),
}


class Layer(nn.Linear):
    def forward(self, x):
        """Old torch cannot multiply fp16 on the CPU."""
        return nn.functional.linear(x, self.weight.float(), self.bias.float())


def point_cuda_at_the_host():
    def place(engine, *_):
        engine.device, engine.world_size, engine.global_rank = torch.device("cpu"), 1, 0

    deepspeed.DeepSpeedEngine._set_distributed_vars = place
    # It takes only tensors on a GPU, and a single rank has nothing to reduce.
    deepspeed.DeepSpeedEngine.buffered_allreduce_fallback = mock.Mock()
    torch.Tensor.pin_memory = torch.Tensor.cuda = lambda tensor, *_: tensor
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.device_count, torch.cuda.get_device_capability = lambda: 1, lambda *_: (7, 0)
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    for name in ("Stream", "Event", "current_stream", "synchronize", "set_device"):
        setattr(torch.cuda, name, mock.Mock())
    for name in filter(lambda name: "memory_" in name, dir(torch.cuda)):  # For its log.
        setattr(torch.cuda, name, lambda: 0)
    for name in ("ByteTensor", "FloatTensor", "IntTensor"):
        setattr(torch.cuda, name, getattr(torch, name))


def train(optimizer, is_fp16, zero, make_own=lambda _: None):
    torch.manual_seed(0)
    model, x = nn.Sequential(Layer(9, 32), nn.Tanh(), Layer(32, 4)), torch.randn(16, 9)
    config = {
        "train_batch_size": len(x),
        "optimizer": {"type": optimizer, "params": dict(OPTIONS)},
        "fp16": {"enabled": is_fp16, "loss_scale": 0, "initial_scale_power": 4},
        "zero_optimization": {"reduce_bucket_size": 10000, "allgather_bucket_size": 10000, **zero},
        "zero_allow_untested_optimizer": True,
    }
    arguments, own = argparse.Namespace(local_rank=0), make_own(model.parameters())
    engine, *_ = deepspeed.initialize(
        arguments, model, own, model.parameters(), config_params=config
    )
    losses, x = [], x.to(engine.device)
    for _ in range(10):
        loss = nn.functional.mse_loss(engine(x), x[:, :4].sin())
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    unwrapped = getattr(engine.optimizer, "optimizer", engine.optimizer)
    return {"optimizer": type(unwrapped).__name__, "losses": losses}


device, *names = sys.argv[1:]
if device == "cpu":
    point_cuda_at_the_host()
deepspeed.init_distributed("gloo" if device == "cpu" else "nccl")
results = {name: train(*SETUPS[name]) for name in names}
for name in filter(lambda name: name.startswith("adam"), names):
    results[name]["with torch"] = train(*SETUPS[name], partial(torch.optim.AdamW, **OPTIONS))
Path("results.json").write_text(json.dumps(results))
sys.stdout.flush()
os._exit(0)  # After a backward pass, torch 1.7.1 can crash while Python 3.9 shuts down.
