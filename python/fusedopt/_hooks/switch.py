"""The environment variable that overrides a hook for one run."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence


class Switch(enum.Enum):
    OFF = "0"
    ON = "1"
    FORCE = "force"  # Also serves a release that is not recognized.


_SYNONYMS = {"": "1", "on": "1", "true": "1", "yes": "1", "off": "0", "false": "0", "no": "0"}


def read_switch(variable: str, allowed: Sequence[Switch]) -> Switch:
    text = os.environ.get(variable, "").strip().lower()
    *others, last = values = [switch.value for switch in allowed]
    if (value := _SYNONYMS.get(text, text)) not in values:
        raise ValueError(f"{variable} must be {', '.join(others)} or {last}, not {text!r}")
    return Switch(value)
