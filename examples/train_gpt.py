"""Trains a GPT on Python's own documentation, with fusedopt beside torch's fused AdamW.

All runs start from the same weights, see the same batches and take turns step by step. The exit
status is 1 if a run does not learn, or if one that should follow torch's loss parts from it.
"""

from __future__ import annotations

import argparse
import copy
import inspect
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics
from statistics import mean, median

import torch
from gpt import GPT, SIZES, add_lora
from recipes import BASELINE, RECIPES
from seeds import Outcome, for_each_seed, print_summary
from training import Run, batches

# Losses are shown and compared as medians over this many stretches of the run. Rounding alone can
# decide whether a loss spikes for a step or two.
ROWS = 10
LEARNING_RATES = {"gpt2": 2e-4, "small": 5e-4, "tiny": 1e-3}
LORA_LEARNING_RATE = 1e-3
GPT2_MEMORY_BYTES = 20e9


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    outcomes = for_each_seed(partial(compare, options), options.seeds, options.jobs)
    if len(outcomes) > 1:
        print_summary(options.seeds, outcomes, BASELINE)
    return int(any(outcome.complaints for outcome in outcomes))


def compare(options: argparse.Namespace, seed: int) -> Outcome:
    """The seed decides the first weights and the order of the batches."""
    size, device = SIZES[options.model], torch.device(options.device)
    lr, max_grad_norm = LEARNING_RATES[options.model], None if options.no_clip else 1.0

    def read(text: str) -> Iterator[torch.Tensor]:
        return batches(text, options.batch_size, size.context + 1, device, seed)

    torch.manual_seed(seed)
    with device:
        model = GPT(size)
    data = read("\n".join(topics.values()))
    if options.lora:
        print(f"Pre-training for {options.steps} steps, then fine-tuning on Python source code")
        pretraining = Run(model, RECIPES["adamw"], lr, options.steps, max_grad_norm)
        for _ in range(options.steps):
            pretraining.step(next(data))
        add_lora(model)
        data, lr = read(inspect.getsource(argparse)), LORA_LEARNING_RATE

    recipes = {name: RECIPES[name] for name in (BASELINE, *options.runs)}
    if device.type == "cpu" and torch.__version__ < "2.4":
        print("This torch has no fused AdamW for the CPU, so its plain one is the baseline")
        recipes[BASELINE] = replace(recipes[BASELINE], optimizer=torch.optim.AdamW)
    runs = {
        name: Run(copy.deepcopy(model), recipe, lr, options.steps, max_grad_norm)
        for name, recipe in recipes.items()
    }
    describe(options, runs[BASELINE])
    first_batch = next(data)
    train(runs, itertools.chain([first_batch], data), options.steps)

    complaints = [
        f"{name}: {complaint}"
        for name, run in runs.items()
        if (complaint := judge(run, runs[BASELINE], first_batch))
    ]
    print("", *complaints or ["All losses are as they should be."], sep="\n")
    last = stretches(options.steps)[-1].start
    return Outcome({name: mean(run.losses[last:]) for name, run in runs.items()}, complaints)


def describe(options: argparse.Namespace, baseline: Run) -> None:
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    parameters = sum(param.numel() for param in baseline.params)
    print(
        f"{options.model} on {hardware}: {parameters / 1e6:.2f}M trained parameters in "
        f"{len(baseline.params)} tensors, batches of {options.batch_size} x "
        f"{SIZES[options.model].context} tokens, {'no' if options.no_clip else 'with'} clipping"
        f"{', float32 weights under bf16 autocast' if baseline.autocast else ''}\n"
        f"'{BASELINE}' is torch.optim.AdamW. Columns without that word are fusedopt.\n"
    )


def train(runs: dict[str, Run], data: Iterator[torch.Tensor], steps: int) -> None:
    def print_row(label: str, cells: Iterable[str]) -> None:
        padded = (cell.rjust(max(len(name), 8) + 2) for name, cell in zip(runs, cells))
        print(label.ljust(24), *padded, sep="", flush=True)

    print_row("", runs)
    for stretch in stretches(steps):
        for _ in stretch:
            batch = next(data)
            for run in runs.values():
                run.step(batch)
        losses = (median(run.losses[stretch.start :]) for run in runs.values())
        print_row(f"loss, steps {stretch.start + 1}-{stretch.stop}", map("{:.4f}".format, losses))
    print_row("whole step, median ms", (f"{median(run.step_ms):.2f}" for run in runs.values()))
    print_row("optimizer, median ms", (f"{median(run.optimizer_ms):.2f}" for run in runs.values()))


def stretches(steps: int) -> list[range]:
    return [range(row * steps // ROWS, (row + 1) * steps // ROWS) for row in range(ROWS)]


def judge(run: Run, baseline: Run, first_batch: torch.Tensor) -> str | None:
    """Says what is wrong with a finished run, or returns None."""
    if not all(map(math.isfinite, run.losses)):
        return "the loss is not finite"
    with torch.no_grad():
        if not run.loss(first_batch) < 0.99 * run.losses[0]:
            return "the loss on the first batch has not fallen"
    tolerance = run.recipe.tolerance or math.inf
    for stretch in stretches(len(run.losses)):
        ours, theirs = (median(r.losses[step] for step in stretch) for r in (run, baseline))
        if abs(ours - theirs) > tolerance * theirs:
            return f"the loss parts from torch's by step {stretch.stop}"
    return None


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs",
        nargs="+",
        choices=[name for name in RECIPES if name != BASELINE],
        default=["adamw"],
        help="what to train beside torch (default: adamw)",
    )
    parser.add_argument("--model", choices=SIZES, help="default: gpt2 on a GPU with 20 GB free")
    parser.add_argument("--lora", action="store_true", help="compare on a LoRA fine-tune")
    parser.add_argument("--no-clip", action="store_true", help="leave gradients unclipped")
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=8, help="default: %(default)s")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[0], help="compare once for each (default: 0)"
    )
    parser.add_argument("--jobs", type=int, default=1, help="seeds to run at once (default: 1)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")

    options = parser.parse_args(arguments)
    if options.steps < ROWS or options.batch_size < 1:
        parser.error(f"--steps must be at least {ROWS}, and --batch-size at least 1")
    if options.jobs < 1 or len(set(options.seeds)) < len(options.seeds):
        parser.error("--jobs must be at least 1, and --seeds must all differ")
    if options.device == "cuda" and not has_gpu:
        parser.error("torch sees no GPU; python -m fusedopt.info says why")
    if options.model is None:
        roomy = options.device == "cuda" and torch.cuda.mem_get_info()[0] >= GPT2_MEMORY_BYTES
        options.model = "gpt2" if roomy else "tiny"
    return options


if __name__ == "__main__":
    sys.exit(main())
