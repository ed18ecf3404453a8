"""The names that `optim` takes. They follow from the classes that fusedopt exports."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import fusedopt

if TYPE_CHECKING:
    from .._base import FusedOptimizer

# Each gives its whole format, so that the name decides it and not a checkpoint.
_FULL = {"state_dtype": "float32", "master_weights": True, "master_bits": 32}
_SMALL = {"state_dtype": "int8", "master_weights": True, "master_bits": 24}
_ENDINGS = {
    "": _FULL,
    "_8bit": _SMALL,
    "_offload": {**_SMALL, "state_device": "cpu", "grad_device": "cpu"},
}


class Choice(NamedTuple):
    kind: type[FusedOptimizer]
    options: dict[str, Any]


def classes() -> list[type[FusedOptimizer]]:
    from .._base import FusedOptimizer

    exported = (getattr(fusedopt, name) for name in fusedopt.__all__ if name[0].isupper())
    return [each for each in exported if issubclass(each, FusedOptimizer)]


@functools.cache
def choices() -> dict[str, Choice]:
    found = {}
    for kind in sorted(classes(), key=lambda each: each.__name__):
        for ending, options in _ENDINGS.items():
            found[f"fusedopt_{kind.__name__.lower()}{ending}"] = Choice(kind, options)
    return found


def add_to(names: Any) -> None:
    """As real members of `OptimizerNames`, since command lines take their choices from those."""
    for value in choices():
        member: Any = str.__new__(names, value)
        member._name_, member._value_, member.__objclass__ = value.upper(), value, names
        # It is pickled as a plain string, so that training_args.bin opens without fusedopt.
        member.__reduce_ex__ = lambda _, value=value: (str, (value,))
        names._member_map_[member._name_] = names._value2member_map_[value] = member
        names._member_names_.append(member._name_)
