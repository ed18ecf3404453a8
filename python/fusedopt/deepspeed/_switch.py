"""The environment variable that overrides the hook for one run."""

import enum
import os

VARIABLE = "FUSEDOPT_DEEPSPEED"


class Switch(enum.Enum):
    OFF = "0"
    ON = "1"
    FORCE = "force"  # Also serves the ops of a release that is not recognized.


_SYNONYMS = {"": "1", "on": "1", "true": "1", "yes": "1", "off": "0", "false": "0", "no": "0"}


def read_switch() -> Switch:
    value = os.environ.get(VARIABLE, "").strip().lower()
    try:
        return Switch(_SYNONYMS.get(value, value))
    except ValueError:
        raise ValueError(f"{VARIABLE} must be 0, 1 or force, not {value!r}") from None
