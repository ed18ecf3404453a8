"""What the benchmark's commands share: their common options, and where their reports go."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..._loader import BackendError

Report = dict[str, Any]


class Parser(argparse.ArgumentParser):
    def __init__(self, module: str, description: str | None) -> None:
        super().__init__(
            f"python -m {module}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.add_argument(
            "--device",
            type=_device,
            default="cuda" if torch.cuda.is_available() else "cpu",
            help="cpu, cuda or cuda:N. Default: %(default)s",
        )

    def add_report_options(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON instead of the table")
        self.add_argument(
            "--output", type=_output, metavar="FILE", help="also write the JSON to FILE, as it goes"
        )

    def add_filter(
        self, name: str, choices: Iterable[str], default: Iterable[str], summary: str
    ) -> None:
        names = list(choices)
        text = f"any of: {', '.join(names)}. {summary}"
        self.add_argument(
            name, nargs="+", choices=names, default=list(default), metavar="NAME", help=text
        )

    def add_peers(self, peers: Iterable[str], installed: Collection[str]) -> None:
        self.add_filter("--peers", [*peers, "none"], installed, "Default: those installed")

    def chosen_peers(self, names: list[str]) -> list[str]:
        chosen = [name for name in names if name != "none"]
        if missing := set(chosen) - set(self.get_default("peers")):
            self.error(f"not installed: {', '.join(sorted(missing))}")
        return chosen


def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def conduct(
    run: Callable[[argparse.Namespace], Iterator[Report]],
    format_report: Callable[[Report], str],
    options: argparse.Namespace,
    package_field: str = "optimizer",
) -> int:
    """Prints and saves a run's report. Returns the exit status, which no peer's failure affects.

    `run` yields the report as it grows, so that a run which is killed keeps what it has measured.
    """
    output: Path | None = options.output
    try:
        with _stdout_to_stderr():
            for report in run(options):
                # A pipe or /dev/stdout cannot be written over, so it gets the last report alone.
                if output and not (output.is_fifo() or output.is_symlink()):
                    output.write_text(_as_json(report) + "\n")
    except BackendError as error:
        print(error, file=sys.stderr)
        return 1
    print(_as_json(report) if options.json else format_report(report), flush=True)
    if output:
        output.write_text(_as_json(report) + "\n")
    ours = (result for result in report["results"] if result[package_field] == "fusedopt")
    return int(any(result["status"] == "failed" for result in ours))


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _as_json(report: Report) -> str:
    return json.dumps(report, indent=1)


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


def _device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise argparse.ArgumentTypeError(f"{name!r} is not cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"torch sees {torch.cuda.device_count()} GPUs")
    return device


def _output(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is not a file in an existing folder")
    return path
