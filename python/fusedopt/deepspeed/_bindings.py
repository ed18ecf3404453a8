"""Reads what a pybind11 module exports, so that each function can be compared by itself."""

from __future__ import annotations

import re
from collections import defaultdict

_TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])\'|\w+|\S', re.DOTALL)
_MODULE = "m"  # As all of DeepSpeed's bindings name it.


def exports_in(source: str) -> dict[str, list[str]]:
    """The overloads of each `function`, `class.method` and, for its constructors, `class`."""
    tokens = [token for token in _TOKEN.findall(source) if not token.startswith(("//", "/*"))]
    exports = defaultdict(list)
    owner = ""
    for place, token in enumerate(tokens):
        if token == "class_":
            owner = next((each.strip('"') for each in tokens[place:] if each[0] == '"'), "")
        elif tokens[place : place + 3] == [".", "def", "("]:
            arguments = _up_to_the_closing_bracket(tokens[place + 3 :])
            name = arguments[0].strip('"') if arguments and arguments[0][0] == '"' else ""
            path = ("" if tokens[place - 1] == _MODULE else owner, name)
            exports[".".join(filter(None, path))].append(_without_prose(arguments))
    return {name: sorted(overloads) for name, overloads in exports.items()}


def _up_to_the_closing_bracket(tokens: list[str]) -> list[str]:
    depth = 1
    for place, token in enumerate(tokens):
        depth += (token == "(") - (token == ")")
        if not depth:
            return tokens[:place]
    return tokens


def _without_prose(tokens: list[str]) -> str:
    """Docstrings and messages may be reworded. Names have no spaces."""
    return "".join(token for token in tokens if " " not in token)
