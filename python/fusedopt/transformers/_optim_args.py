"""Reads `optim_args` as people type it."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping
from typing import Any

_WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["none", "null"], None),
    **dict.fromkeys(["inf", "+inf", ".inf", "infinity", "math.inf"], math.inf),
    **dict.fromkeys(['float("inf")', "float('inf')"], math.inf),
}


def parse(optim_args: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """Reads the likes of "state_dtype=int8, master_weights=true, betas=(0.9, 0.95)"."""
    if isinstance(optim_args, Mapping):  # From YAML, where 1e-6 is a string.
        return {keyword: value_of(str(value)) for keyword, value in optim_args.items()}
    parsed: dict[str, Any] = {}
    for item in filter(str.strip, _items(optim_args or "")):
        keyword, _, text = (part.strip() for part in item.partition("="))
        if not keyword or not text:
            raise ValueError(
                f"optim_args has {item.strip()!r} where name=value belongs; "
                "a pair needs brackets, as in betas=(0.9, 0.95)"
            )
        if keyword in parsed:
            raise ValueError(f"optim_args gives {keyword} twice")
        parsed[keyword] = value_of(text)
    return parsed


def _items(text: str) -> Iterator[str]:
    """Splits at the commas that are outside all brackets."""
    start = depth = 0
    for at, character in enumerate(text):
        depth += (character in "([") - (character in ")]")
        if character == "," and depth <= 0:
            yield text[start:at]
            start = at + 1
    yield text[start:]


def value_of(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text.removeprefix("torch.")
    return tuple(value) if isinstance(value, list) else value
