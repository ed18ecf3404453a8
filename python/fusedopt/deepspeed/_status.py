"""Whether DeepSpeed would get fusedopt's ops here, and why."""

from dataclasses import dataclass

from ._hook import is_active
from ._switch import VARIABLE, Switch, read_switch


@dataclass(frozen=True)
class Status:
    enabled: bool
    detail: str


def status() -> Status:
    """The state of the hook for this process. It imports neither torch nor DeepSpeed."""
    from ._startup import installed_files, renewal  # Training has no use for their imports.

    try:
        switch = read_switch()
    except ValueError as error:
        return Status(False, str(error))
    if switch is Switch.OFF:
        return Status(False, f"turned off for this run by {VARIABLE}")
    files = installed_files()
    for path in files:
        if command := renewal(path):
            return Status(
                True, f"through {path}, which is out of date; to renew it, run: {command}"
            )
    if files:
        return Status(True, f"through {files[0]}")
    if is_active():
        return Status(True, "in this process only")
    return Status(False, "to turn it on, run: python -m fusedopt.deepspeed enable")
