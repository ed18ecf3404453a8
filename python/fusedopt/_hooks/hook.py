"""One package's hook: how it is turned on, and whether it is."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from .switch import Switch, read_switch
from .watcher import Watcher


@dataclass(frozen=True)
class Status:
    enabled: bool
    detail: str


@dataclass(frozen=True)
class Hook:
    package: str  # `fusedopt.<package>` has its `enable()` and its command.
    watcher: Watcher
    switches: tuple[Switch, ...] = (Switch.OFF, Switch.ON)

    @property
    def variable(self) -> str:
        return f"FUSEDOPT_{self.package.upper()}"

    def switch(self) -> Switch:
        return read_switch(self.variable, self.switches)

    def is_active(self) -> bool:
        return self.watcher in sys.meta_path

    def enable(self) -> None:
        if not self.is_active() and self.switch() is not Switch.OFF:
            self.watcher.start()

    def status(self) -> Status:
        from . import startup  # Training has no use for its imports.

        try:
            switch = self.switch()
        except ValueError as error:
            return Status(False, str(error))
        if switch is Switch.OFF:
            return Status(False, f"turned off for this run by {self.variable}")
        files = startup.installed_files(self.package)
        for path in files:
            if command := startup.renewal(self.package, path):
                return Status(
                    True, f"through {path}, which is out of date; to renew it, run: {command}"
                )
        if files:
            return Status(True, f"through {files[0]}")
        if self.is_active():
            return Status(True, "in this process only")
        return Status(False, f"to turn it on, run: python -m fusedopt.{self.package} enable")
