"""Words the errors that name a parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._compat import is_nested
from .native import Group

_PHRASES = {"param": "it", "grad": "its gradient", "mirror": "its 16-bit copy"}


def name_of(groups: Sequence[Group], index: int) -> str:
    """Such as "parameter 3 of group 0 (torch.float32, shape (8, 4), on cpu)"."""
    for number, group in enumerate(groups):
        if index < len(group["params"]):
            names = group.get("param_names")
            label = repr(names[index]) if names else index
            return f"parameter {label} of group {number} ({describe(group['params'][index])})"
        index -= len(group["params"])
    raise IndexError(index)


def cause_of(key: str, fault: str) -> str:
    return f"{_PHRASES.get(key, f'its {key}')} {fault}"


def refused(groups: Sequence[Group], index: int, cause: object) -> RuntimeError:
    return RuntimeError(
        f"fusedopt cannot update {name_of(groups, index)}: {cause}. Nothing was changed."
    )


def refused_alone(param: Tensor, key: str, fault: str, action: str) -> RuntimeError:
    """For a parameter that comes without its groups, as those of DeepSpeed's ops do."""
    cause = cause_of(key, fault)
    return RuntimeError(f"fusedopt cannot {action} a parameter ({describe(param)}): {cause}.")


def describe(tensor: Any) -> str:
    if not isinstance(tensor, Tensor):
        return type(tensor).__name__
    shape = "nested" if is_nested(tensor) else f"shape {tuple(tensor.shape)}"
    return f"{tensor.dtype}, {shape}, on {tensor.device}"
