"""Trains a small model with DeepSpeed, and its twin with torch. It knows nothing of fusedopt."""

import copy
import json
import os
import re
import sys
from pathlib import Path

import deepspeed
import torch
from torch import nn

OPTIONS = {"lr": 0.01, "weight_decay": 0.1}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
NVME = {"offload_optimizer": {"device": "nvme", "nvme_path": "swap"}}
SETUPS = {
    "adamw-zero2": ("AdamW", {"stage": 2}),
    "adamw-zero2-torchs": ("AdamW", {"stage": 2}, {"torch_adam": True}),
    "adamw-zero3-offload": ("AdamW", {"stage": 3, **OFFLOAD}),
    "adamw-zero3-nvme": ("AdamW", {"stage": 3, **NVME}),
    "lamb": ("Lamb", {"stage": 0}),
    "lion": ("Lion", {"stage": 0}),
    "lion-zero2-offload": ("Lion", {"stage": 2, **OFFLOAD}),
    "adagrad-zero2-offload": ("Adagrad", {"stage": 2, **OFFLOAD}),
}
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def loss_of(model, x):
    return nn.functional.mse_loss(model(x), x[:, :3].sin())


def train(optimizer, zero, options=()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 31), nn.Tanh(), nn.Linear(31, 3))
    if "nvme" in str(zero):  # DeepSpeed swaps nothing smaller than a megabyte.
        model.extend([nn.Linear(3, 100_000), nn.Softmax(-1), nn.Linear(100_000, 3)])
    twin, x = copy.deepcopy(model), torch.randn(16, 9)
    config = {
        "train_batch_size": len(x),
        "gradient_clipping": 0,
        "optimizer": {"type": optimizer, "params": dict(options, **OPTIONS)},
        "zero_optimization": {"reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4, **zero},
    }
    engine, *_ = deepspeed.initialize(None, model, None, model.parameters(), config=config)
    adamw, share = torch.optim.AdamW(twin.parameters(), **OPTIONS), x[rank::ranks]
    result = {"losses": [], "losses with torch": []}
    for _ in range(10):
        loss = loss_of(engine, share)
        engine.backward(loss)
        engine.step()
        result["losses"].append(loss.item())
        result["losses with torch"].append(loss_of(twin, share).item())
        adamw.zero_grad()
        loss_of(twin, x).backward()
        adamw.step()
    return result


wanted = os.environ.get("SETUPS", "")  # A pattern for their names.
results = {name: train(*setup) for name, setup in SETUPS.items() if re.match(wanted, name)}
Path(f"rank{rank}.json").write_text(json.dumps(results))
torch.distributed.barrier()
sys.stdout.flush()
os._exit(0)  # A thread of gloo's that frees a tensor while Python shuts down aborts the process.
