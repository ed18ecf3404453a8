"""Shows fusedopt's backends, whether they can run on this machine, and what to fix."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

from .findings import gather
from .layout import format_report
from .report import build_report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fusedopt.info", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--check",
        action="store_true",
        help="take a real step on each device, and exit with 1 unless all of them are served",
    )
    options = parser.parse_args(arguments)
    report = build_report(gather(take_steps=options.check))
    text = json.dumps(report, indent=2) if options.json else format_report(report)
    sys.stdout.write(f"{text}\n")  # One write, which `| head` cannot cut short.
    return int(options.check and not report["ok"])


if __name__ == "__main__":
    sys.exit(main())
