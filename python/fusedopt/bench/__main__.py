"""Times optimizer steps on the parameter shapes of real models.

A step only moves memory, so each time stands beside its floor: the bytes that it must move,
divided by the bandwidth of a plain copy in the same run. A time is the wall time of the public
step() in eager mode: eight steps between two synchronizations, median of five, after three
warm-up steps, of which the last is checked against float64. On a GPU, "host ms" is the time until
one call on an idle device returns, and "extra MB" is the peak of torch's allocator beyond the
parameters, gradients and state. On a CPU a step can beat the floor, because a copy also fetches
the memory that it overwrites. Exits with 1 if fusedopt fails on any case.

fusedopt.bench.training measures whole training steps, and fusedopt.bench.drift the error of 8-bit
moments.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from .harness.command import Parser, Report, conduct, count
from .harness.device import open_device
from .harness.timing import copy_bandwidth
from .step.contenders import FUSEDOPT, PEERS, Contender
from .step.measurement import Case, measure
from .step.report import add_results, describe_run, format_report
from .step.steps import STEPS
from .step.workloads import WORKLOADS

_GRADIENTS_HELP = """fixed (default): they stay in place. moving: they are other tensors at new
addresses on every step, as in training. Swapping them is not the optimizer's work, so host and
device both pause for a fixed span around each swap, and that span is subtracted"""
_GROUPS_HELP = """one (default): all tensors share a parameter group. each: every tensor has its
own, as with a rate for each layer. The table adds ",groups" to the names of such steps"""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    if options.threads:
        torch.set_num_threads(options.threads)
    return conduct(_run, format_report, options)


def _run(options: argparse.Namespace) -> Iterator[Report]:
    device = open_device(options.device)
    contenders = [FUSEDOPT, *(_label(PEERS[name]) for name in options.peers)]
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
        yield add_results(run, bandwidth, results)


def _label(peer: Contender) -> Contender:
    """Keeps fusedopt's kernels from being reported as DeepSpeed's."""
    if peer.package != "deepspeed":
        return peer
    from ..deepspeed import status

    return replace(peer, name="deepspeed+fusedopt") if status().enabled else peer


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("fusedopt.bench", __doc__)
    parser.add_report_options()
    parser.add_argument("--threads", type=count, metavar="N", help="CPU threads. Default: torch's")
    parser.add_filter("--workloads", [*WORKLOADS], [*WORKLOADS], "Default: all that fit in memory")
    usual = [name for name, step in STEPS.items() if step.by_default]
    parser.add_filter("--steps", [*STEPS, "all"], usual, f"Default: those up to {usual[-1]}")
    parser.add_peers(PEERS, [name for name, peer in PEERS.items() if peer.installed])
    parser.add_filter("--gradients", ["fixed", "moving"], ["fixed"], _GRADIENTS_HELP)
    parser.add_filter("--groups", ["one", "each"], ["one"], _GROUPS_HELP)

    options = parser.parse_args(arguments)
    if "all" in options.steps:
        options.steps = [*STEPS]
    options.peers = parser.chosen_peers(options.peers)
    return options


if __name__ == "__main__":
    sys.exit(main())
