"""Follows docs/troubleshooting.md where DeepSpeed cannot take 8-bit moments."""

import json
import os
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.checkpoint import ds_to_universal

import fusedopt


def make(zero, state_dtype, **settings):
    torch.manual_seed(0)
    model = torch.nn.Linear(600, 501)  # DeepSpeed swaps nothing smaller than a megabyte.
    optimizer = fusedopt.AdamW(model.parameters(), state_dtype=state_dtype)
    config = {
        "train_batch_size": 4,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4, **zero},
        **settings,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], optimizer


def train(engine, steps=3):
    losses = []
    for _ in range(steps):
        loss = engine(torch.linspace(-1, 1, 2400).view(4, 600)).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def convert(engine, folder):
    info = {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}}
    engine.save_checkpoint(folder, "zero", client_state=info)
    sys.argv[1:] = [f"--input_folder={folder}/zero", f"--output_folder={folder}/universal"]
    sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def through_a_universal_checkpoint(stage):
    engine, _ = make({"stage": stage}, "int8")
    train(engine)
    error = error_of(convert, engine, f"coded{stage}")

    engine, optimizer = make({"stage": stage}, "int8")
    engine.load_checkpoint(f"coded{stage}", "zero")
    for group in optimizer.param_groups:
        group["state_dtype"] = torch.float32
    train(engine, 1)
    convert(engine, f"wide{stage}")
    expected = train(engine)

    engine, optimizer = make({"stage": stage}, None, checkpoint={"load_universal": True})
    engine.load_checkpoint(f"wide{stage}", "universal")
    for group in optimizer.param_groups:
        group["state_dtype"] = "int8"
    losses = train(engine)
    assert all("exp_avg_codes" in entry for entry in optimizer.state.values())
    return {"error": error, "losses": losses, "expected": expected}


def offloaded(device, state_dtype):
    offload = {"device": device, "nvme_path": "swap"}
    return train(make({"stage": 3, "offload_optimizer": offload}, state_dtype)[0], 4)


results = {f"zero{stage}": through_a_universal_checkpoint(stage) for stage in (2, 3)}
results["nvme"] = {
    "error": error_of(offloaded, "nvme", "int8"),
    "losses": offloaded("cpu", "int8"),
    "expected": offloaded("nvme", None),
}
Path("results.json").write_text(json.dumps(results))
os._exit(0)  # A thread of gloo's that frees a tensor while Python shuts down aborts the process.
