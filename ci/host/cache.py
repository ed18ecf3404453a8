"""A folder of things that are slow to make, each named after everything that went into it."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ci import FactoryError


def digest(recipe: object) -> str:
    """Identifies a value built from strings, bytes, sequences, dicts and dataclasses."""
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        if ":" in str(self.root):
            raise FactoryError(
                f"{self.root} has a colon, so it can be neither mounted nor put on the PATH; "
                "set FUSEDOPT_CACHE to another folder"
            )

    def entry(self, name: str, recipe: object, fill: Callable[[Path], None]) -> Path:
        """Returns the folder for `recipe`, calling `fill` on an empty one if it is not there yet.

        An entry counts only once `fill` has returned, so what an interrupted run left half made is
        made again, and what it finished is kept. Concurrent runs wait for each other.
        """
        folder = self.root / f"{name}-{digest(recipe)}"
        finished = folder / ".finished"
        with FileLock(self.root / "locks" / folder.name):
            if not finished.exists():
                if folder.exists():
                    shutil.rmtree(folder)
                folder.mkdir()
                fill(folder)
                finished.touch()
        return folder

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the cache's disk; /tmp is often too small for a torch."""
        parent = self.root / "scratch"
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            yield Path(folder)
