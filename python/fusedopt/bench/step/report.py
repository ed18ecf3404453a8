"""The times of optimizer steps, as JSON data and as a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

import torch

from ..._text import format_table
from ..harness.command import Report
from ..harness.machine import describe_machine, format_device, format_software
from .measurement import Case, Result


def describe_run(device: torch.device, cases: Sequence[Case]) -> Report:
    return {
        **describe_machine(device, (case.contender.package for case in cases)),
        "workloads": {
            workload.name: {"tensors": len(workload.shapes), "parameters": workload.parameters}
            for workload in (case.workload for case in cases)
        },
    }


def add_results(run: Report, bandwidth: float, results: Sequence[Result]) -> Report:
    return {**run, "copy_bytes_per_second": bandwidth, "results": [asdict(r) for r in results]}


def format_report(report: Report) -> str:
    rows = [
        [
            *("workload", "step", "optimizer", "gradients"),
            *("ms", "floor ms", "/ floor", "host ms", "extra MB", ""),
        ]
    ]
    for result in (Result(**fields) for fields in report["results"]):
        extra_mb = None if result.extra_bytes is None else result.extra_bytes / 1e6
        figures = (result.ms, result.floor_ms, result.ratio, result.host_ms, extra_mb)
        step = result.step + (",groups" if result.groups == "each" else "")
        rows.append(
            [
                *(result.workload, step, result.optimizer, result.gradients),
                *("-" if figure is None else f"{figure:.3f}" for figure in figures),
                f"{result.status}: {result.reason}" if result.reason else "",
            ]
        )
    return "\n".join(
        [
            f"{format_device(report)}, copies at {report['copy_bytes_per_second'] / 1e9:.1f} GB/s",
            format_software(report),
            "",
            format_table(rows, right_aligned=range(4, 9)),
        ]
    )
