"""Prints how far a rule with 8-bit moments strays from float32, on six streams of gradients.

Drift is |dp - dp32| / |dp32| after 2,000 steps on 16,384 float32 weights, all optimizers given the
same gradients. The rules have their usual settings, and SGD a momentum of 0.9. In brackets is the
largest single update over float32's largest. The base gradient is 1e-3 x (a fresh N(0, 1) +
a fixed N(0, 0.1^2) per element), and each stream multiplies it:

  even     by 1                       rare     by 1 with chance 1%, else by 0
  fading   by 0.01^(t / steps)        spread   by a fixed 10^(-4 U(0, 1)) per element
  tiny     by 3e-5                    outlier  by 1e4 in every 32nd element
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._text import format_table
from .harness.command import Parser, Report, conduct, count, describe_error
from .harness.device import open_device
from .harness.machine import describe_machine, format_device, format_software

STREAMS = ("even", "fading", "tiny", "rare", "spread", "outlier")
# A whole number of every format's blocks, so that the streams can be the rows of one tensor.
_ELEMENTS = 16_384


RULES: dict[str, dict[str, Any]] = {
    "Adam": {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8},
    "Lion": {"lr": 1e-4, "betas": (0.9, 0.99)},
    "SGD": {"lr": 1e-2, "momentum": 0.9},
    "Adagrad": {"lr": 1e-2, "eps": 1e-10},
}


@dataclass(frozen=True)
class Format:
    module: str
    optimizer: str  # With {} for the rule.
    options: dict[str, Any]
    needs_gpu: bool = False


FLOAT32 = Format("fusedopt", "{}", {})
FUSEDOPT = Format("fusedopt", "{}", {"state_dtype": "int8"})
PEERS = {
    "bitsandbytes": Format("bitsandbytes.optim", "{}8bit", {}),
    "flashoptim": Format("flashoptim", "Flash{}", {"master_weight_bits": None}, needs_gpu=True),
    "torchao": Format("torchao.optim", "{}8bit", {}),
}


def gradients(steps: int) -> Iterator[Tensor]:
    """A row for each stream. They are made on the CPU, so that every device sees the same."""
    generator = torch.Generator().manual_seed(0)
    offset = 0.1 * torch.randn(_ELEMENTS, generator=generator)
    spread = 10 ** (-4 * torch.rand(_ELEMENTS, generator=generator))
    outlier = torch.ones(_ELEMENTS)
    outlier[::32] = 1e4
    for step in range(steps):
        base = 1e-3 * (torch.randn(_ELEMENTS, generator=generator) + offset)
        factors: dict[str, float | Tensor] = {
            "even": 1.0,
            "fading": 0.01 ** (step / steps),
            "tiny": 3e-5,
            "rare": torch.rand(_ELEMENTS, generator=generator) < 0.01,
            "spread": spread,
            "outlier": outlier,
        }
        yield torch.stack([base * factors[stream] for stream in STREAMS])


def follow(form: Format, rule: str, steps: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns how far the weights moved in all, and each stream's largest single update."""
    weights = torch.zeros(len(STREAMS), _ELEMENTS, device=device)
    kind = getattr(importlib.import_module(form.module), form.optimizer.format(rule))
    optimizer = kind([weights.requires_grad_()], **RULES[rule], **form.options)
    largest = torch.zeros(len(STREAMS), device=device)
    for gradient in gradients(steps):
        before = weights.detach().clone()
        weights.grad = gradient.to(device)
        optimizer.step()
        largest = torch.maximum(largest, (weights.detach() - before).abs().amax(1))
    return weights.detach().double(), largest


def compare(
    form: Format, rule: str, exact: tuple[Tensor, Tensor], steps: int, device: torch.device
) -> Report:
    if form.needs_gpu and device.type != "cuda":
        return {"status": "skipped", "reason": "it needs a GPU", "streams": {}}
    try:
        if not hasattr(importlib.import_module(form.module), form.optimizer.format(rule)):
            return {"status": "skipped", "reason": f"it has no {rule} in 8 bits", "streams": {}}
        moved, largest = follow(form, rule, steps, device)
    except Exception as error:  # A peer that cannot compile must not cost the other results.
        return {"status": "failed", "reason": describe_error(error), "streams": {}}
    exact_moved, exact_largest = exact
    drifts = ((moved - exact_moved).norm(dim=1) / exact_moved.norm(dim=1)).tolist()
    streams = {
        stream: {"drift": drift, "largest_update": ratio}
        for stream, drift, ratio in zip(STREAMS, drifts, (largest / exact_largest).tolist())
    }
    return {"status": "ok", "reason": None, "streams": streams}


def format_report(report: Report) -> str:
    measured = [result for result in report["results"] if result["status"] == "ok"]
    rows = [["stream", *(result["optimizer"] for result in measured)]]
    for stream in STREAMS:
        cells = (result["streams"][stream] for result in measured)
        rows.append([stream, *map("{drift:.3f} ({largest_update:,.2f}x)".format_map, cells)])
    missing = (result for result in report["results"] if result["reason"])
    return "\n".join(
        [
            f"{report['rule']}'s drift from float32 after {report['steps']} steps "
            "(and the largest update over its)",
            f"{format_device(report)}, {format_software(report)}",
            "",
            format_table(rows, right_aligned=range(1, len(rows[0]))),
            *map("{optimizer} {status}: {reason}".format_map, missing),
        ]
    )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("fusedopt.bench.drift", __doc__)
    parser.add_report_options()
    parser.add_peers(PEERS, [name for name in PEERS if importlib.util.find_spec(name)])
    parser.add_argument("--rule", choices=RULES, default="Adam", help="default: %(default)s")
    parser.add_argument("--steps", type=count, default=2000, help="default: %(default)s")
    options = parser.parse_args(arguments)
    options.peers = parser.chosen_peers(options.peers)
    return conduct(_run, format_report, options)


def _run(options: argparse.Namespace) -> Iterator[Report]:
    formats = {"fusedopt": FUSEDOPT, **{name: PEERS[name] for name in options.peers}}
    device = open_device(options.device).torch
    rule, steps = options.rule, options.steps
    report = {**describe_machine(device, formats), "rule": rule, "steps": steps, "results": []}
    exact = follow(FLOAT32, rule, steps, device)
    for name, form in formats.items():
        print(f"Taking {steps} steps with {name}", file=sys.stderr)
        report["results"].append({"optimizer": name, **compare(form, rule, exact, steps, device)})
        yield report


if __name__ == "__main__":
    sys.exit(main())
