"""Prints the time, GPU memory and host memory of whole training steps, for each recipe.

The model is transformers' Llama with random bf16 weights and gradient checkpointing, and it trains
with AdamW on one batch again and again. A time is that of one pass with its share of the step: the
median of four steps after two, over --passes. GPU memory is torch's peak, and host memory the
process's resident peak. "bare" has no optimizer, and drops each gradient as it arrives. In a
recipe's name, +backward is step_in_backward=True, +host is state_device="cpu" and +grads is
grad_device="cpu". With +trainer, Hugging Face's Trainer runs the steps, and is given the same
options as optim="fusedopt_adamw_offload". Exits with 1 if fusedopt fails, or its loss does not
fall, in any case.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch

from ... import _compat
from ..._text import format_table
from ..harness.command import Parser, Report, conduct, count
from ..harness.device import open_device
from ..harness.machine import describe_machine, format_device, format_software
from .link import link_bytes_per_second
from .loops import Schedule
from .measurement import Bench, Result
from .models import MODELS, Batch
from .recipes import BARE, PEERS, RECIPES


def main(arguments: Sequence[str] | None = None) -> int:
    return conduct(_run, format_report, _parse(arguments), package_field="package")


def _run(options: argparse.Namespace) -> Iterator[Report]:
    device = open_device(options.device)
    # Peers come last, so that what their imports leave in memory is not laid to the others.
    recipes = [BARE, *map(RECIPES.__getitem__, options.recipes)]
    recipes += map(PEERS.__getitem__, options.peers)
    report = describe_machine(device.torch, ["transformers", *(each.package for each in recipes)])
    uses_link = device.torch.type == "cuda" and any(each.host_bytes for each in recipes)
    link = link_bytes_per_second(device.torch) if uses_link else None
    cap = options.gpu_memory and 1e9 * options.gpu_memory
    if cap:
        total = torch.cuda.get_device_properties(device.torch).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total))
    schedule = Schedule(options.passes, options.max_grad_norm)
    bench = Bench(device, options.batches, options.steps, cap or math.inf, schedule, options.resume)
    report.update(
        **schedule._asdict(),
        resumes=bool(options.resume),
        gpu_cap_bytes=cap,
        link_bytes_per_second=link,
        models={name: {"parameters": MODELS[name].parameters} for name in options.models},
        results=[],
    )
    for recipe in recipes:
        for model in options.models:
            print(f"{model} {recipe.name}: ", end="", file=sys.stderr, flush=True)
            results = bench.measure(model, recipe)
            print(*(r.reason or f"{r.ms:.1f} ms" for r in results), sep=", ", file=sys.stderr)
            report["results"] += map(asdict, results)
            yield report


def format_report(report: Report) -> str:
    results = [Result(**fields) for fields in report["results"]]
    rows = [["model", "batch", "recipe", "ms", "/ bare", "GPU GB", "host GB", "loss", ""]]
    for bare in (result for result in results if result.recipe == BARE.name):
        rows += (_row(r, bare) for r in results if (r.model, r.batch) == (bare.model, bare.batch))
    machine = [format_device(report)]
    if cap := report["gpu_cap_bytes"]:
        machine.append(f"capped at {cap / 1e9:g} GB")
    if (passes := report["passes"]) > 1:
        machine.append(f"{passes} passes a step")
    if limit := report["max_grad_norm"]:
        machine.append(f"clipped at {limit:g}")
    if link := report["link_bytes_per_second"]:
        machine.append(f"link {link / 1e9:.1f} GB/s each way at once")
    return "\n".join(
        [
            ", ".join(machine),
            format_software(report),
            "",
            format_table(rows, right_aligned=range(3, 8)),
        ]
    )


def _row(result: Result, bare: Result) -> list[str]:
    def figure(value: float | None, unit: float | None, digits: int) -> str:
        return "-" if value is None or unit is None else f"{value / unit:.{digits}f}"

    return [
        *(result.model, result.batch, result.recipe),
        *(figure(result.ms, 1, 1), figure(result.ms, bare.ms, 2)),
        *(figure(result.gpu_bytes, 1e9, 2), figure(result.host_bytes, 1e9, 2)),
        f"{result.losses[0]:.3f} -> {result.losses[-1]:.3f}" if result.losses else "-",
        f"{result.status}: {result.reason}" if result.reason else "",
    ]


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("fusedopt.bench.training", __doc__)
    parser.add_report_options()
    parser.add_filter("--models", MODELS, [], "Default: llama-1b on a GPU, tiny on the CPU")
    parser.add_argument(
        "--batches",
        nargs="+",
        type=Batch.parse,
        metavar="NxTOKENS",
        help="default: 2x1024 8x1024 on a GPU, 2x64 on the CPU",
    )
    parser.add_filter("--recipes", RECIPES, RECIPES, "Default: all")
    parser.add_peers(PEERS, [name for name, peer in PEERS.items() if find_spec(peer.package)])
    parser.add_argument("--steps", type=count, default=4, help="timed steps. Default: %(default)s")
    parser.add_argument("--passes", type=count, default=1, help="in a step. Default: %(default)s")
    parser.add_argument("--max-grad-norm", type=float, metavar="NORM", help="default: no clipping")
    parser.add_argument(
        "--resume",
        type=Path,
        metavar="FOLDER",
        help="after the first step, save fusedopt's run in this folder and resume it",
    )
    parser.add_argument(
        "--gpu-memory", type=float, metavar="GB", help="the most that torch may take of the GPU"
    )

    options = parser.parse_args(arguments)
    on_gpu = options.device.type == "cuda"
    if _compat.RELEASE < (2, 1) or not find_spec("transformers"):
        parser.error("this needs torch 2.1 or later, and: pip install transformers")
    if options.gpu_memory is not None and not (on_gpu and 0 < options.gpu_memory < math.inf):
        parser.error("--gpu-memory needs a GPU, and a number of GB above 0")
    if options.max_grad_norm is not None and not options.max_grad_norm > 0:
        parser.error("--max-grad-norm needs a number above 0")
    if options.resume and not options.resume.is_dir():
        parser.error(f"--resume: {options.resume} is not a folder")
    options.peers = parser.chosen_peers(options.peers)
    options.models = options.models or ["llama-1b" if on_gpu else "tiny"]
    usual_batches = [Batch(2, 1024), Batch(8, 1024)] if on_gpu else [Batch(2, 64)]
    options.batches = options.batches or usual_batches
    for name in ("models", "batches", "recipes", "peers"):
        setattr(options, name, list(dict.fromkeys(getattr(options, name))))
    return options


if __name__ == "__main__":
    sys.exit(main())
