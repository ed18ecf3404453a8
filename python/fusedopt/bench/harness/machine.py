"""The hardware and software of a run, with which every report begins."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Iterable

import torch

from ..._cpu import cpu_name
from ..._loader import load_backend, name_of
from .command import Report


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


def format_device(report: Report) -> str:
    hardware = report["hardware"]
    if hardware["device"] == "cpu":
        return f"{hardware['name']} ({hardware['cpu_isa']}, {hardware['threads']} threads)"
    return str(hardware["name"])


def format_software(report: Report) -> str:
    versions = (f"{name} {version}" for name, version in report["versions"].items())
    return ", ".join([f"backend {report['backend']}", *versions])


def _version_of(package: str) -> str:
    if package in ("torch", "fusedopt"):  # torch's metadata on PyPI leaves out its CUDA.
        return str(importlib.import_module(package).__version__)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
