"""Opens the pickles of earlier releases."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ..state.formats import codes
from .groups import FORMAT_KEY, NEWEST_FORMAT


def marked(attributes: dict[str, Any]) -> dict[str, Any]:
    # So that it names no private class.
    state = defaultdict(dict, attributes["state"])
    return {**attributes, "state": state, FORMAT_KEY: NEWEST_FORMAT}


def upgraded(attributes: dict[str, Any]) -> dict[str, Any]:
    attributes = dict(attributes)
    if attributes.pop(FORMAT_KEY, None) is None:
        # These were False whether or not anyone had chosen that.
        for options in attributes["defaults"], *attributes["param_groups"]:
            for name in "stochastic_rounding", "master_weights":
                if options.get(name) is False:
                    options[name] = None
    state = attributes["state"]
    for param, entry in state.items():
        if isinstance(entry, dict) and codes.HEADERS in entry:
            state[param] = entry = codes.CodedEntry(entry)
            if isinstance(length := entry.get(codes.LENGTH), int):
                entry[codes.LENGTH] = codes.as_length(length)
    return attributes
