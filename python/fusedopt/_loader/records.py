"""Reads the JSON files that the build and the wheel factory generate."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def read_record(path: Path, parse: Callable[[Any], T], damaged: Callable[[str], T]) -> T:
    """Returns `parse` of the file's content or, if either step fails, `damaged` of the reason."""
    try:
        return parse(json.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        return damaged(f"{path} cannot be read ({type(error).__name__}: {error})")
