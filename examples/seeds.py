"""Repeats a comparison with several seeds, to tell a recipe's effect from chance."""

import contextlib
import io
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch


class Outcome(NamedTuple):
    final_losses: dict[str, float]
    complaints: list[str]


Comparison = Callable[[int], Outcome]


def for_each_seed(compare: Comparison, seeds: Sequence[int], jobs: int) -> list[Outcome]:
    """A small model leaves a GPU idle most of the time, so several jobs can share one."""
    if jobs == 1:
        return [compare(seed) for seed in seeds]
    outcomes = []
    threads = max(1, torch.get_num_threads() // jobs)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (threads,)) as pool:
        for outcome, printed in pool.map(partial(_quietly, compare), seeds):
            print(printed, flush=True)
            outcomes.append(outcome)
    return outcomes


def _quietly(compare: Comparison, seed: int) -> tuple[Outcome, str]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return compare(seed), printed.getvalue()


def print_summary(seeds: Sequence[int], outcomes: Sequence[Outcome], baseline: str) -> None:
    def print_row(label: str, *cells: str) -> None:
        print(label.ljust(16), *(cell.rjust(11) for cell in cells), sep="")

    print("\nMean loss over the last tenth. The spread is from the best seed to the worst.")
    print_row("", *(f"seed {seed}" for seed in seeds), "mean", "spread", f"vs {baseline}")
    theirs = mean(outcome.final_losses[baseline] for outcome in outcomes)
    for name in outcomes[0].final_losses:
        losses = [outcome.final_losses[name] for outcome in outcomes]
        ours = mean(losses)
        spread = (max(losses) - min(losses)) / ours
        figures = (f"{loss:.4f}" for loss in (*losses, ours))
        print_row(name, *figures, f"{spread:.2%}", f"{ours / theirs - 1:+.2%}")
