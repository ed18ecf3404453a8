"""Writes a file so that a full disk or an interruption leaves the old one whole."""

import os
import shutil
from pathlib import Path

from ci import FactoryError


def put(path: Path, content: str | Path) -> None:
    """`content` is the text, or a file to copy."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        if isinstance(content, Path):
            shutil.copyfile(content, partial)
        else:
            partial.write_text(content, encoding="utf-8")
        with partial.open("rb") as file:
            os.fsync(file.fileno())  # Some file systems find out only now that they are full.
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        raise FactoryError(f"cannot write {path}, which is as it was: {error}") from None
    finally:
        partial.unlink(missing_ok=True)
