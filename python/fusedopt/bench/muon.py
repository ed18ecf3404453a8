"""Times whole steps of Muon on the hidden matrices of real models, beside torch.optim.Muon.

A time is the wall time of step() on float32 parameters: eight steps between two synchronizations,
median of five. The error is that of the first step, for the first matrix, against the same
polynomial in float64. Extra memory is the peak beyond the parameters, gradients and state. A
workload that does not fit in memory is skipped.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import fusedopt

from .._text import format_table
from .harness.command import Parser, Report, conduct
from .harness.device import Device, open_device
from .harness.machine import describe_machine, format_device, format_software
from .harness.timing import WARM_UP_CALLS, wall_seconds
from .step.model import Model
from .step.workloads import Shape, Workload

_MOST_ERROR = 0.04
_BYTES_HELD, _HEADROOM_BYTES = 12, 2 << 30
_PROJECTIONS_7B = 4 * [(4096, 4096)] + 2 * [(11008, 4096)] + [(4096, 11008)]
WORKLOADS: dict[str, Sequence[Shape]] = {
    "gpt2": 12 * [(2304, 768), (768, 768), (3072, 768), (768, 3072)],
    "llama-1b": 16 * (2 * [(2048, 2048), (512, 2048), (8192, 2048)] + [(2048, 8192)]),
    "llama-7b/4": 8 * [*_PROJECTIONS_7B],
    "moe": 128 * [(768, 2048), (768, 2048), (2048, 768)],
    "lora": 32 * [each for rows, cols in _PROJECTIONS_7B for each in ((16, cols), (rows, 16))],
}


def exact_update(gradient: Tensor) -> Tensor:
    """Of a first step with the default options, without the rate."""
    rows, columns = gradient.shape
    x = gradient.double().t() if rows > columns else gradient.double()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.t()
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    update: Tensor = x.t() * (rows / columns) ** 0.5 if rows > columns else x
    return update


def measure(name: str, kind: type[torch.optim.Optimizer], device: Device) -> Report:
    needed = _BYTES_HELD * sum(map(math.prod, WORKLOADS[name])) + _HEADROOM_BYTES
    if needed > device.free_bytes():
        return {"status": "skipped", "error": None, "ms": None, "extra_bytes": None}
    params = Model(Workload(name, [*WORKLOADS[name]]), torch.float32, device.torch, False).params
    first, options = params[0], {"lr": 1.0, "weight_decay": 0.0}
    assert first.grad is not None
    before, exact = first.detach().double(), exact_update(first.grad)
    optimizer = kind(params, **options)  # type: ignore[arg-type]
    optimizer.step()
    error = float((before - first.detach() - exact).norm() / exact.norm())
    if not error < _MOST_ERROR:
        return {"status": "failed", "error": error, "ms": None, "extra_bytes": None}
    for _ in range(WARM_UP_CALLS - 1):
        optimizer.step()
    device.reset_peak_bytes()
    held = device.peak_bytes()
    ms = 1e3 * wall_seconds(optimizer.step, device)
    peak = device.peak_bytes()
    extra = None if held is None or peak is None else peak - held
    return {"status": "ok", "error": error, "ms": ms, "extra_bytes": extra}


def format_report(report: Report) -> str:
    rows = [["workload", "optimizer", "ms", "error", "extra MB"]]
    for each in report["results"]:
        ms = each["status"] if each["ms"] is None else f"{each['ms']:.2f}"
        extra = "-" if each["extra_bytes"] is None else f"{each['extra_bytes'] / 1e6:.0f}"
        error = "-" if each["error"] is None else f"{each['error']:.4f}"
        rows.append([each["workload"], each["optimizer"], ms, error, extra])
    title = f"{format_device(report)}, {format_software(report)}"
    return f"{title}\n\n{format_table(rows, right_aligned=range(2, 5))}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("fusedopt.bench.muon", __doc__)
    parser.add_report_options()
    parser.add_filter("--workloads", [*WORKLOADS], [*WORKLOADS], "Default: all")
    parser.add_argument("--alone", action="store_true", help="leave torch's Muon out")
    return conduct(_run, format_report, parser.parse_args(arguments))


def _run(options: argparse.Namespace) -> Iterator[Report]:
    device = open_device(options.device)
    kinds = {"fusedopt": fusedopt.Muon, "torch": getattr(torch.optim, "Muon", None)}
    report = {**describe_machine(device.torch, kinds), "results": []}
    for workload in options.workloads:
        for name, kind in kinds.items():
            if kind and (name == "fusedopt" or not options.alone):
                print(f"Timing {name} on {workload}", file=sys.stderr)
                result = measure(workload, kind, device)
                report["results"].append({"workload": workload, "optimizer": name, **result})
                yield report


if __name__ == "__main__":
    sys.exit(main())
