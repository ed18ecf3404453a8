"""Times optimizer steps on the parameter shapes of real models.

A step only moves memory, so each time stands beside its floor: the bytes that it must move,
divided by the bandwidth of a plain copy in the same run. A time is the wall time of the public
step() in eager mode: eight steps between two synchronizations, median of five, after three
warm-up steps, of which the last is checked against float64. On a GPU, "host ms" is the time until
one call on an idle device returns, and "extra MB" is the peak of torch's allocator beyond the
parameters, gradients and state. On a CPU a step can beat the floor, because a copy also fetches
the memory that it overwrites. Exits with 1 if fusedopt fails on any case.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from .._loader import BackendError
from .contenders import FUSEDOPT, PEERS, Contender
from .device import open_device
from .measurement import Case, measure
from .report import Report, add_results, describe_run, format_report
from .steps import STEPS
from .timing import copy_bandwidth
from .workloads import WORKLOADS

_GRADIENTS_HELP = """fixed (default): they stay in place. moving: they are other tensors at new
addresses on every step, as in training. Swapping them is not the optimizer's work, so host and
device both pause for a fixed span around each swap, and that span is subtracted"""
_GROUPS_HELP = """one (default): all tensors share a parameter group. each: every tensor has its
own, as with a rate for each layer. The table adds ",groups" to the names of such steps"""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    if options.threads:
        torch.set_num_threads(options.threads)
    try:
        with _stdout_to_stderr():
            report = _run(options)
    except BackendError as error:
        print(error, file=sys.stderr)
        return 1
    text = json.dumps(report, indent=1)
    print(text if options.json else format_report(report), flush=True)
    if options.output:
        options.output.write_text(text + "\n")
    ours = (result for result in report["results"] if result["optimizer"] == FUSEDOPT.name)
    return int(any(result["status"] == "failed" for result in ours))


def _run(options: argparse.Namespace) -> Report:
    device = open_device(options.device)
    contenders = [FUSEDOPT, *(_label(PEERS[name]) for name in options.peers if name != "none")]
    cases = [
        Case(WORKLOADS[workload], STEPS[step], contender, gradients, groups)
        for workload, step, contender, gradients, groups in itertools.product(
            options.workloads, options.steps, contenders, options.gradients, options.groups
        )
        if step in contender.steps[device.torch.type]
    ]
    run = describe_run(device.torch, cases)
    print("Measuring the copy bandwidth", file=sys.stderr)
    bandwidth = copy_bandwidth(device)
    results = []
    for number, case in enumerate(cases, start=1):
        title = f"{case.workload.name} {case.step.name} {case.contender.name} {case.gradients}"
        print(f"[{number}/{len(cases)}] {title}: ", end="", file=sys.stderr, flush=True)
        results.append(result := measure(case, device, bandwidth))
        print(result.reason or f"{result.ms:.3f} ms", file=sys.stderr)
    return add_results(run, bandwidth, results)


def _label(peer: Contender) -> Contender:
    """Keeps fusedopt's kernels from being reported as DeepSpeed's."""
    if peer.package != "deepspeed":
        return peer
    from ..deepspeed import status

    return replace(peer, name="deepspeed+fusedopt") if status().enabled else peer


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps what peers and their compilers print out of the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)  # Native code has a buffer of its own.
        os.dup2(saved, 1)
        os.close(saved)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m fusedopt.bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def add_filter(name: str, choices: list[str], default: list[str], summary: str) -> None:
        text = f"any of: {', '.join(choices)}. {summary}"
        parser.add_argument(
            name, nargs="+", choices=choices, default=default, metavar="NAME", help=text
        )

    installed = [name for name, peer in PEERS.items() if peer.installed]
    parser.add_argument(
        "--device",
        type=_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda or cuda:N. Default: %(default)s",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads. Default: torch's")
    add_filter("--workloads", [*WORKLOADS], [*WORKLOADS], "Default: all that fit in memory")
    usual = [name for name, step in STEPS.items() if step.by_default]
    add_filter("--steps", [*STEPS, "all"], usual, f"Default: those up to {usual[-1]}")
    add_filter("--peers", [*PEERS, "none"], installed, "Default: those installed")
    add_filter("--gradients", ["fixed", "moving"], ["fixed"], _GRADIENTS_HELP)
    add_filter("--groups", ["one", "each"], ["one"], _GROUPS_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the JSON to FILE")

    options = parser.parse_args(arguments)
    if "all" in options.steps:
        options.steps = [*STEPS]
    if options.threads is not None and options.threads < 1:
        parser.error("--threads must be at least 1")
    if missing := set(options.peers) - {*installed, "none"}:
        parser.error(f"not installed: {', '.join(sorted(missing))}")
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        parser.error(f"--output: {options.output} is not a file in an existing folder")
    return options


def _device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise argparse.ArgumentTypeError(f"{name!r} is not cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"torch sees {torch.cuda.device_count()} GPUs")
    return device


if __name__ == "__main__":
    sys.exit(main())
