"""The commands of a hook: enable, disable and status."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

from . import startup
from .hook import Hook


def run(hook: Hook, description: str, show_details: Callable[[], None]) -> int:
    """`show_details` says what the hook would serve, and is called only if it is on."""
    parser = argparse.ArgumentParser(f"python -m fusedopt.{hook.package}", description=description)
    commands = parser.add_subparsers(dest="command", required=True)
    enable = commands.add_parser("enable", help="hook every Python process that starts from now on")
    enable.add_argument(
        "--user",
        action="store_true",
        help="for this user only, even if the environment is writable",
    )
    commands.add_parser("disable", help="remove the hook")
    commands.add_parser("status", help="say whether the hook is on, and what it would serve")
    arguments = parser.parse_args()

    if arguments.command == "disable":
        return _disable(hook)
    if arguments.command == "enable":
        try:
            startup.install(hook.package, arguments.user)
        except OSError as error:
            print(
                f"Could not enable the hook: {error}.\n"
                f"Call fusedopt.{hook.package}.enable() at the top of the script instead.",
                file=sys.stderr,
            )
            return 1
    state = hook.status()
    print(f"{'enabled' if state.enabled else 'disabled'}: {state.detail}", flush=True)
    if state.enabled:
        show_details()
    return 0


def _disable(hook: Hook) -> int:
    files = startup.installed_files(hook.package)
    for path in files:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            print(
                f"Could not remove {path} ({error.strerror}).\n"
                f"{hook.variable}=0 turns the hook off for one run.",
                file=sys.stderr,
            )
            return 1
        print(f"disabled: removed {path}")
    if not files:
        print("disabled: there was no hook to remove")
    return 0
