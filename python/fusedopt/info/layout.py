"""The report as text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from .._loader.choice import OLDEST_TORCH_OF_CLASSES
from .._loader.machine import dotted, major_minor
from .._text import format_table
from .report import Report


def format_report(report: Report) -> str:
    sections = [
        _section(f"fusedopt {report['version']}", _environment(report)),
        _section("Backends", "\n".join(map(_backend, report["backends"])) or "none"),
        _section("Devices", format_table([_device(device) for device in report["devices"]])),
    ]
    if report["ok"]:
        sections.append(_wheel(report["wheel"]))
    for problem in report["problems"]:
        rows = _labelled("cause", problem["cause"]) + _labelled("fix", problem["fix"])
        sections.append(_section(f"Problem: {problem['summary']}", format_table(rows)))
    return "\n\n".join(sections)


def _section(title: str, body: str) -> str:
    return f"{title}\n{textwrap.indent(body, '  ')}"


def _labelled(label: str, lines: Sequence[str]) -> list[list[str]]:
    return [[label if number == 0 else "", line] for number, line in enumerate(lines)]


def _environment(report: Report) -> str:
    torch, driver, cpu = (report[key] for key in ("torch", "driver", "cpu"))
    kernels = f"; has {cpu['isa']}, using the {cpu['kernels']} kernels" if cpu["kernels"] else ""
    return format_table(
        [
            ["system", f"{report['system']} on {report['processor']}"],
            ["Python", report["python"]],
            ["glibc", report["glibc"] or "none"],
            ["torch", _torch(torch["version"], torch) if torch else "cannot be imported"],
            *_classes(torch),
            ["driver", f"supports CUDA {driver['cuda']}" if driver else "none"],
            ["CPU", f"{cpu['name']}{kernels}"],
            ["DeepSpeed hook", _hook(report["deepspeed"])],
            ["Trainer hook", _hook(report["transformers"])],
        ]
    )


def _classes(torch: Report | None) -> list[list[str]]:
    if not torch or major_minor(torch["version"]) >= OLDEST_TORCH_OF_CLASSES:
        return []
    needed = dotted(OLDEST_TORCH_OF_CLASSES)
    return [["", f"only DeepSpeed's ops are served; fusedopt's own classes need torch {needed}"]]


def _hook(status: Report) -> str:
    return f"{'on' if status['enabled'] else 'off'}; {status['detail']}"


def _torch(version: str, build: Report) -> str:
    rocm = "; a ROCm build, so the CPU is served and AMD GPUs are not" if build.get("rocm") else ""
    return f"{version}, C++ ABI {int(bool(build['cxx11_abi']))}{rocm}"


def _backend(backend: Report) -> str:
    if backend["reason"] is None:
        verdict = "in use"
    else:
        verdict = f"{'usable' if backend['usable'] else 'not usable'}; {backend['reason']}"
    rows = [
        ["from", f"{backend['distribution']} {backend['version']}"],
        ["for torch", _torch(backend["torch"], backend) if backend["torch"] else "any"],
        ["built by", f"{backend['compiler']}, CUDA {backend['cuda'] or 'left out'}"],
        ["archs", " ".join(backend["archs"]) or "none"],
        ["PTX", " ".join(backend["ptx"]) or "none"],
    ]
    title = f"{backend['name']}: {verdict}"
    return _section(title, format_table(rows)) if backend["version"] else title


def _device(device: Report) -> list[str]:
    verdict = f"served by {device['backend']}" if device["backend"] else "NOT SERVED"
    if device["code"]:
        verdict += f" from {device['code']}"
    if device["step"]:
        verdict += f"; a real step {device['step']}"
    return [device["device"], f"{device['name']} ({device['arch']})", verdict]


def _wheel(wheel: Report) -> str:
    best = f" The wheel for this machine is {wheel['name']}." if wheel["name"] else ""
    if not wheel["steps"]:
        return f"Nothing to fix.{best}"
    title = f"Nothing to fix.{best}\nA linked backend would be faster on many small tensors:"
    return _section(title, "\n".join(wheel["steps"]))
