"""The factory's command line."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ci import ROOT, commands, matrix
from ci.ending import exit_status, stop_as_on_ctrl_c
from ci.host.engine import ENGINES
from ci.host.images import POLICIES

Command = Callable[[matrix.Matrix, argparse.Namespace], None]


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    return exit_status(lambda: options.command(matrix.load(options.matrix), options))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ci/factory", description="fusedopt's wheel factory.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Command, *groups: Callable[[argparse.ArgumentParser], None]) -> None:
        summary = command.__doc__
        subparser = subparsers.add_parser(command.__name__, help=summary, description=summary)
        subparser.set_defaults(command=command)
        for group in groups:
            group(subparser)
        subparser.add_argument(
            "--matrix", type=Path, default=ROOT / "matrix.yaml", help="default: matrix.yaml"
        )

    add(commands.build, _selection, _build_options, _engine, _wheelhouse)
    add(commands.sdist, _wheelhouse)
    add(commands.step, _selection, _step_options, _engine, _wheelhouse)
    add(commands.audit, _selection, _wheelhouse)
    add(commands.index, _index_options, _wheelhouse)
    add(commands.generate)
    add(commands.jobs, _jobs_options)
    add(commands.preflight)
    add(commands.publish, _wheelhouse)
    add(commands.upload, _upload_options, _wheelhouse)
    add(commands.lint)
    add(commands.toolchain)
    return parser


def _selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pairs", nargs="*", metavar="PAIR", help="cu118-torch21, or fusedopt")
    parser.add_argument(
        "--python", action="append", default=[], metavar="X.Y", help="may repeat; default: all"
    )
    parser.add_argument(
        "--arch",
        action="append",
        default=[],
        type=_processor,
        choices=matrix.PROCESSORS,
        help="may repeat; default: x86_64",
    )
    parser.add_argument(
        "--for",
        dest="interpreter",
        metavar="PYTHON",
        help="the wheels that fit this interpreter's torch, and this machine's GPUs",
    )
    parser.add_argument(
        "--only", metavar="WHEELS", help="these and nothing else, as in cu118-torch21-cp311,..."
    )


def _processor(text: str) -> str:
    name = text.lower().replace("-", "_")
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def _build_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--list", action="store_true", help="show the matrix and stop")
    parser.add_argument("--dry-run", action="store_true", help="show the work and stop")
    parser.add_argument(
        "--image",
        choices=POLICIES,
        default="auto",
        help="default: PyPA's where it can be pulled, otherwise a local one",
    )


def _step_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--torch-index",
        default="",
        metavar="URL",
        help="the folder above PyTorch's indexes cu118, cu126 and so on; without it, "
        "each release's default build stands in for its others",
    )
    parser.add_argument(
        "--strict", action="store_true", help="fail where a stand-in cannot run a linked backend"
    )


def _index_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--site", type=Path, default=ROOT / "site", help="default: site/")
    parser.add_argument(
        "--releases",
        type=Path,
        metavar="JSON",
        help="link to the assets in GitHub's listing of releases, in place of the wheelhouse",
    )


def _jobs_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tag", help="plan this release's full matrix, not the smoke set")


def _upload_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--released", action="store_true", help="take the latest GitHub release, not the wheelhouse"
    )


def _engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        type=str.lower,
        choices=ENGINES,
        help="default: FUSEDOPT_ENGINE, or else the first of these that works",
    )
    parser.add_argument(
        "--install-engine",
        action="store_true",
        help="if none works, install podman with apt-get; needs root",
    )


def _wheelhouse(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wheelhouse", type=Path, default=ROOT / "wheelhouse", help="default: wheelhouse/"
    )


if __name__ == "__main__":
    stop_as_on_ctrl_c()
    sys.exit(main())
