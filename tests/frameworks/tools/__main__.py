"""Runs a tool's own command line on the CPU, with adamw_torch and with fusedopt's names.

Only the optimizer's line differs between the configs. The tool has to be installed in this Python,
with `python -m fusedopt.transformers enable` done. The model is downloaded from the Hugging Face
hub. Exits with 1 if a run fails, did not use its optimizer, or strays from adamw_torch's losses.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch
import yaml

import fusedopt

from .configs import STEPS, TOOLS, write_data, write_model

NAMES = ["fusedopt_adamw", "fusedopt_adamw_8bit", "fusedopt_adamw_offload"]
TOLERANCE = 0.05  # Of the range of adamw_torch's losses.
BIN = Path(sys.executable).parent
VARIABLES = {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    **dict.fromkeys(["DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"], "1"),
}


def command_of(tool, ranks):
    if ranks == 1:
        return tool.command
    torchrun = ["torchrun", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [*torchrun, "-m", f"trl.scripts.{tool.command[1]}", "--config"]


def train(tool, method, name, ranks):
    """Returns the logged steps."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder)
        write_data(folder)
        config = {**tool.config, **getattr(tool, method), tool.key: name}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        result = subprocess.run(
            [*command_of(tool, ranks), "config.yaml"],
            cwd=folder,
            env={**os.environ, **VARIABLES},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        checkpoint = next(folder.rglob(f"checkpoint-{STEPS}"), None)
        if result.returncode or not checkpoint:
            sys.exit(f"{result.stdout[-4000:]}\n{method} with {name} failed")
        check_optimizer(torch.load(checkpoint / "optimizer.pt", mmap=True), name)
        log = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return [line for line in log if "loss" in line]


def check_optimizer(saved, name):
    is_ours = "fusedopt_format" in saved["param_groups"][0]
    has_8_bits = all("exp_avg_codes" in entry for entry in saved["state"].values())
    if (is_ours, has_8_bits) != (name in NAMES, name in NAMES[1:]):
        sys.exit(f"the checkpoint is not that of {name}")


def main():
    parser = argparse.ArgumentParser("scripts/check-tools", description=__doc__)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("--methods", nargs="+", choices=["full", "lora"], default=["full", "lora"])
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--ranks", type=int, default=1, help="for TRL, under torchrun")
    options = parser.parse_args()
    tool = TOOLS[options.tool]
    if options.ranks < 1 or (options.ranks > 1 and tool.package != "trl"):
        parser.error("--ranks must be 1, or more for TRL")
    if not (status := fusedopt.transformers.status()).enabled:
        parser.error(f"the hook is off; {status.detail}")
    packages = [tool.package, "transformers", "accelerate", "torch"]
    try:
        print(*(f"{each} {metadata.version(each)}" for each in packages), sep=", ")
    except metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed in {sys.executable}")

    has_strayed = False
    for method in options.methods:
        theirs = None
        for name in ["adamw_torch", *options.names]:
            log = train(tool, method, name, options.ranks)
            theirs = theirs or log
            losses = [line["loss"] for line in theirs]
            gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(log, theirs))
            has_strayed |= not gap <= TOLERANCE * (max(losses) - min(losses))
            ends = (
                f"{key} {log[0][key]:.4f} -> {log[-1][key]:.4f}" for key in ("loss", "grad_norm")
            )
            print(f"{options.tool} {method} {name:23}", *ends, f"largest gap {gap:.5f}", sep="  ")
    return int(has_strayed)


if __name__ == "__main__":
    sys.exit(main())
