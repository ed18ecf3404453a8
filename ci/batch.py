"""Runs one job for each wheel, going on past those that fail."""

import textwrap
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from ci import FactoryError
from ci.host.log import Log
from ci.matrix import Target


def run(targets: Sequence[Target], logs: Path, job: Callable[[Log, Target], str]) -> None:
    """Prints what each job returns, and raises at the end if any failed."""
    failures = []
    for number, target in enumerate(targets, start=1):
        print(f"[{number}/{len(targets)}] {target.label}", flush=True)
        log = Log(logs / f"{target.label}.log")
        started = time.monotonic()
        try:
            outcome = job(log, target)
        except Exception as error:  # such as a damaged download, which concerns this wheel alone
            cause = str(error)
            if not isinstance(error, FactoryError | OSError):
                cause = f"{type(error).__name__}: {error}"
                log.write(traceback.format_exc())
            log.write(f"== failed: {cause}")
            print(textwrap.indent(f"FAILED: {cause}", "    "), flush=True)
            failures.append(f"  {target.label}: see {log.path}")
        else:
            log.progress(f"ok in {time.monotonic() - started:.0f} s: {outcome}")
    print(f"wheels: {len(targets) - len(failures)} passed, {len(failures)} failed", flush=True)
    if failures:
        raise FactoryError("\n".join(["these wheels failed:", *failures]))
