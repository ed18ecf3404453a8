"""python -m fusedopt.deepspeed enable | disable | status"""

import argparse
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from . import _startup, status
from ._recognition import contracts_of, objection
from ._switch import VARIABLE, Switch, read_switch


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m fusedopt.deepspeed",
        description="Makes DeepSpeed use fusedopt's kernels in this Python environment.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    enable = commands.add_parser("enable", help="hook every Python process that starts from now on")
    enable.add_argument(
        "--user",
        action="store_true",
        help="for this user only, even if the environment is writable",
    )
    commands.add_parser("disable", help="remove the hook")
    commands.add_parser("status", help="say whether the hook is on, and which ops it would serve")
    arguments = parser.parse_args()

    if arguments.command == "enable":
        return _enable(arguments.user)
    return _disable() if arguments.command == "disable" else _show_status()


def _enable(for_user: bool) -> int:
    try:
        _startup.install(for_user)
    except OSError as error:
        print(
            f"Could not enable the hook: {error}.\n"
            "Call fusedopt.deepspeed.enable() at the top of the script instead.",
            file=sys.stderr,
        )
        return 1
    return _show_status()


def _disable() -> int:
    files = _startup.installed_files()
    for path in files:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            print(
                f"Could not remove {path} ({error.strerror}).\n"
                f"{VARIABLE}=0 turns the hook off for one run.",
                file=sys.stderr,
            )
            return 1
        print(f"disabled: removed {path}")
    if not files:
        print("disabled: there was no hook to remove")
    return 0


def _show_status() -> int:
    state = status()
    print(f"{'enabled' if state.enabled else 'disabled'}: {state.detail}")
    if not state.enabled:
        return 0
    spec = find_spec("deepspeed")
    try:
        version = metadata.version("deepspeed")
    except metadata.PackageNotFoundError:
        version = None
    if not (spec and spec.origin and version):
        print("DeepSpeed is not installed.")
        return 0
    print(f"DeepSpeed {version}")
    unknown = "served by force" if read_switch() is Switch.FORCE else "not recognized"
    package = Path(spec.origin).parent
    for contract in contracts_of(package, version):
        reason = objection(contract, package, version)
        print(f"  {contract.op}: {f'{unknown}; {reason}' if reason else 'served'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
