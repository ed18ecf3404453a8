"""LAMB under FSDP2: torchrun --standalone --nproc-per-node 2 examples/with_fsdp2.py

With --checkpoint, it goes on where the last run stopped, on any number of ranks that divides 12.
"""

from __future__ import annotations

import argparse
import itertools
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from gpt import GPT, SIZES
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from training import batches

import fusedopt


def train(steps: int, checkpoint: Path | None, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model, mesh = GPT(SIZES["tiny"]), init_device_mesh(device.type, (ranks,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    # After sharding, which replaces the parameters. All norms are those of the whole tensors.
    optimizer = fusedopt.LAMB(model.parameters(), lr=1e-2, max_grad_norm=1.0)

    def snapshot(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    first = 0
    if checkpoint and (checkpoint / ".metadata").exists():
        load(state := snapshot(0), checkpoint_id=checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        first = state["step"]

    data = batches(topics["types"], 12, 65, device)
    for step, batch in itertools.islice(enumerate(data, 1), first, first + steps):
        model(batch[rank::ranks]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: gradient norm {optimizer.grad_norm:.5f}", flush=True)
    if checkpoint:
        save(snapshot(first + steps), checkpoint_id=checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    options = parser.parse_args()
    if on_gpus := torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(options.steps, options.checkpoint, torch.device("cuda" if on_gpus else "cpu"))
    dist.destroy_process_group()
    if not on_gpus:
        # torch's caches keep gloo's threads alive, and one that frees a tensor while Python shuts
        # down aborts the process. A barrier does not prevent that.
        os._exit(0)
