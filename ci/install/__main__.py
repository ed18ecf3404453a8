"""Builds fusedopt for a Python's torch and this machine's GPUs, and installs it there.

It needs no root, container or compiler, and changes no other package. The toolchain goes into
FUSEDOPT_CACHE (default: ~/.cache/fusedopt-factory). After a failure, run it again to resume.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from ci import FactoryError, default_cache
from ci.ending import exit_status, stop_as_on_ctrl_c
from ci.host.log import Log
from ci.install import bootstrap
from ci.install.plan import Request, make_plan
from fusedopt._loader.catalog import read_catalog
from fusedopt._loader.machine import Version, read_driver, read_machine, read_torch


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.cpu and (options.cuda or options.gpu):
        parser.error("--cpu leaves the GPU kernels out, so it goes with neither --cuda nor --gpu")
    request = Request(options.cpu, options.cuda, tuple(options.gpu))
    return exit_status(lambda: _install(request, dry_run=options.dry_run))


def _install(request: Request, *, dry_run: bool) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The check at the end shows them.
            torch = read_torch(with_archs=False)
    except Exception as error:  # An import can raise anything.
        cause = f"{type(error).__name__}: {error}"
        raise FactoryError(f"install torch first; {sys.executable} says {cause}") from None
    plan = make_plan(read_machine(torch), read_driver(), read_catalog(), request)
    print(f"fusedopt for {sys.executable}: {plan}", *plan.notes, sep="\n", flush=True)
    if dry_run:
        return

    cache = default_cache().resolve()
    log = Log(cache / "install.log")
    print(f"The toolchain and the log go into {cache}", flush=True)
    sys.path.insert(0, str(bootstrap.libraries(cache, log)))
    from ci.install.build import build_and_install  # which needs those libraries

    build_and_install(cache, log, plan, Path(sys.modules["torch"].__path__[0]))
    print(flush=True)
    # The working folder must not stand in for what was installed.
    if subprocess.call([sys.executable, "-m", "fusedopt.info", "--check"], cwd=cache) != 0:
        raise FactoryError("fusedopt is installed, but its check found the problems above")
    for note in plan.notes:
        print(note)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scripts/install", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "python", nargs="?", metavar="PYTHON", help="the one that has torch; default: python3"
    )
    parser.add_argument(
        "--cuda",
        type=_cuda,
        metavar="X.Y",
        help="on a login node: the CUDA version that nvidia-smi shows on the nodes with the GPUs",
    )
    parser.add_argument(
        "--gpu",
        type=_capability,
        action="append",
        default=[],
        metavar="ARCH",
        help="a compute capability to build for, such as 9.0 or sm_90; may repeat. Default: those "
        "of this machine's GPUs or, with --cuda and no GPU, all, which takes far longer",
    )
    parser.add_argument("--cpu", action="store_true", help="leave the GPU kernels out")
    parser.add_argument("--dry-run", action="store_true", help="say what would be built, and stop")
    return parser


def _cuda(text: str) -> str:
    match = re.fullmatch(r"(?:cu)?([1-9][0-9])\.?([0-9])(?:\.[0-9]+)?", text.strip().lower())
    # A driver's own number, such as 550.54, does not match; 535 does, and no CUDA is that high.
    if not match or int(match[1]) >= 30:
        raise argparse.ArgumentTypeError(f"'{text}' is no CUDA version; write it as in 12.4")
    return f"{match[1]}.{match[2]}"


def _capability(text: str) -> Version:
    match = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(
            f"'{text}' is no compute capability; write it as 9.0 or sm_90. On a machine with the "
            "GPU, `nvidia-smi --query-gpu=compute_cap --format=csv` prints it"
        )
    return int(match[1]), int(match[2])


if __name__ == "__main__":
    stop_as_on_ctrl_c()
    sys.exit(main())
