"""The results of a run with the machine that gave them, as JSON data and as a table."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import torch

from .._cpu import cpu_name
from .._loader import load_backend, name_of
from .._text import format_table
from .command import Report
from .measurement import Case, Result


def describe_machine(device: torch.device, packages: Iterable[str]) -> Report:
    on_gpu = device.type == "cuda"
    backend = load_backend((device.index,) if on_gpu else ())
    return {
        "format": 1,
        "hardware": {
            "device": str(device),
            "name": torch.cuda.get_device_name(device) if on_gpu else cpu_name(),
            "cpu": cpu_name(),
            "cpu_isa": backend.cpu_isa(),
            "threads": torch.get_num_threads(),
        },
        "backend": name_of(backend),
        "versions": {
            "python": platform.python_version(),
            **{package: _version_of(package) for package in sorted({"torch", *packages})},
        },
    }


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


def format_device(report: Report) -> str:
    hardware = report["hardware"]
    if hardware["device"] == "cpu":
        return f"{hardware['name']} ({hardware['cpu_isa']}, {hardware['threads']} threads)"
    return str(hardware["name"])


def format_software(report: Report) -> str:
    versions = (f"{name} {version}" for name, version in report["versions"].items())
    return ", ".join([f"backend {report['backend']}", *versions])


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


def _version_of(package: str) -> str:
    if package in ("torch", "fusedopt"):  # torch's metadata on PyPI leaves out its CUDA.
        return str(importlib.import_module(package).__version__)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
