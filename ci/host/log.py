"""Runs commands with their output in a file, and shows only the progress on the terminal."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from ci import FactoryError

_TAIL_LINES = 25


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")

    def progress(self, message: str) -> None:
        print(f"    {message}", flush=True)
        self.write(f"== {message}")

    def write(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def run(
        self,
        *command: str | Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdout: IO[bytes] | None = None,
        stop_with: signal.Signals = signal.SIGTERM,
    ) -> None:
        words = [str(word) for word in command]
        self.write(f"$ {shlex.join(words)}")
        with self.path.open("a+b") as file:
            start = file.tell()
            process = subprocess.Popen(
                words,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=stdout or file,
                stderr=file,
                start_new_session=True,
            )
            try:
                status = process.wait()
            except KeyboardInterrupt:
                # The whole group, as pip works in a child of its own. And politely: a client that
                # is killed outright leaves its container compiling.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, stop_with)
                process.wait()
                raise
            if status != 0:
                file.seek(start)
                tail = file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
                heading = f"{Path(words[0]).name} ended with status {status}:"
                raise FactoryError("\n".join([heading, *tail]))
