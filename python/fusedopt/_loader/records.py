"""Reads the loader's JSON files, so that damage shows here and not in the middle of a choice."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .machine import major_minor

DAMAGE = (OSError, ValueError, LookupError, TypeError, RecursionError)


@dataclass(frozen=True)
class Record:
    """A JSON object. Each method raises one of DAMAGE for a field that is absent or malformed."""

    fields: Any

    @classmethod
    def read(cls, path: Path) -> Record:
        return cls(json.loads(path.read_bytes()))

    def text(self, key: str) -> str:
        value = self.fields[key]
        if not isinstance(value, str):
            raise TypeError(f"{key} is not text")
        return value

    def optional_text(self, key: str) -> str | None:
        return None if self.fields[key] is None else self.text(key)

    def texts(self, key: str) -> tuple[str, ...]:
        values = self.fields[key]
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise TypeError(f"{key} is not a list of text")
        return tuple(values)

    def version(self, key: str) -> str:
        major_minor(self.text(key))
        return self.text(key)


def describe_damage(path: Path, error: BaseException) -> str:
    return f"{path} cannot be read ({type(error).__name__}: {error})"
