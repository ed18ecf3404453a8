"""Trains a small model under many configurations, with whichever ops DeepSpeed loads.

Arguments: a folder, this side's name, then jobs. "train:CONFIG" saves a checkpoint halfway.
"resume-SIDE:CONFIG" takes the second half from that side's checkpoint. Each leaves a JSON file.
"""

import json
import sys
import tempfile
import traceback
from pathlib import Path

import deepspeed
import torch
from torch import nn

from with_deepspeed.comparison.configs import CONFIGS, HALF


def make_engine(config, seed, swap_folder):
    torch.manual_seed(seed)
    # DeepSpeed swaps nothing below a megabyte, and its checkpoints lose what it did not swap.
    wide, narrow = (2000, 301) if config.offload == "nvme" else (130, 67)
    first = nn.Linear(33, wide), nn.LayerNorm(wide), nn.GELU()
    model = nn.Sequential(*first, nn.Linear(wide, narrow), nn.Linear(narrow, 5))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    if config.offload == "nvme":
        groups = model.parameters()
        deepspeed.zero.Init.param_id = 0  # As in a new process, since files are named by it.
    ds_config = config.ds_config(swap_folder)
    return deepspeed.initialize(model=model, model_parameters=groups, config=ds_config)[0]


def train(engine, steps):
    losses, dtype = [], next(engine.parameters()).dtype
    batches = torch.randn(3, 32, 33, generator=torch.Generator().manual_seed(0)).to(engine.device)
    for step in steps:
        x = batches[step % len(batches)]
        loss = nn.functional.mse_loss(engine(x.to(dtype)).float(), x[:, :5] + x[:, 5:10].sin())
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def run_job(folder, side, task, config):
    # A resumed run starts from other weights, so it can match only by loading.
    engine = make_engine(config, int(task != "train"), tempfile.mkdtemp(dir=folder))
    if task == "train":
        losses = train(engine, range(HALF))
        engine.save_checkpoint(str(folder / side / config.name))
    else:
        losses = []
        source = folder / task.removeprefix("resume-") / config.name
        if engine.load_checkpoint(str(source))[0] is None:
            raise FileNotFoundError("there is no checkpoint to resume")
    losses += train(engine, range(HALF, 2 * HALF))
    engine.destroy()
    return {"losses": losses}


def main(folder, side, *jobs):
    folder = Path(folder)
    (folder / side).mkdir(exist_ok=True)
    for job in jobs:
        task, name = job.split(":")
        try:
            result = run_job(folder, side, task, CONFIGS[name])
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        (folder / side / f"{name}.{task}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
