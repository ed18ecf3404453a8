"""Makes a group's options plain values, and refuses those that make no sense."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._engine import Group

_STATE_DTYPES = ("float32", "bfloat16", "float16", "float64", "int8")
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype)
_LATER_OPTIONS = {"master_bits": 32, "step_in_backward": False, "state_device": None}
_SWITCHES = (
    "always_adapt",
    "amp_scaling",
    "amsgrad",
    "bias_correction",
    "capturable",
    "decoupled_weight_decay",
    "eps_inside_sqrt",
    "grad_averaging",
    "master_weights",
    "maximize",
    "step_in_backward",
    "stochastic_rounding",
)


def options_among(arguments: dict[str, Any], only_if_set: Sequence[str] = ()) -> dict[str, Any]:
    """The options in a constructor's `locals()`, so that its signature is their only list.

    torch.distributed.checkpoint demands every key of a group from a checkpoint. So an option that
    a released class lacked is left out unless it is set.
    """
    left_out = {"self", "params", "__class__", *(k for k in only_if_set if not arguments[k])}
    left_out.update(key for key, usual in _LATER_OPTIONS.items() if arguments.get(key) == usual)
    return {key: value for key, value in arguments.items() if key not in left_out}


def plain(value: Any) -> Any:
    """Builtins in place of NumPy's values and a config tool's containers.

    Those can drag a whole config into a checkpoint, and stop it loading with `weights_only`.
    """
    if type(value) in _PLAIN or isinstance(value, (Tensor, type)):
        return value
    if isinstance(value, torch.device):
        return str(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    for kind in (float, int, str):
        if isinstance(value, kind):
            return value.__getnewargs__()[0]  # str() would give an enum's name, not its value.
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(value[key]) for key in value}
    if isinstance(value, Sequence):
        return tuple(map(plain, value)) if isinstance(value, tuple) else list(map(plain, value))
    return value


def make_plain(group: Group, keys: Iterable[str] | None = None) -> None:
    """Without `keys`, also the user's own."""
    keys = group.keys() - {"params"} if keys is None else group.keys() & keys
    group.update({key: plain(group[key]) for key in keys})


def option_names(defaults: Group) -> set[str]:
    """A group may set those that a class leaves out of its defaults."""
    return {*defaults, *_SWITCHES, *_LATER_OPTIONS, "max_grad_norm", "seed", "state_dtype"}


def dtype_name(dtype: object) -> str | None:
    """For a `state_dtype`, given as torch's or NumPy's dtype, or by name."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    name = str(getattr(torch, _SHORT_NAMES.get(name, name), name)).removeprefix("torch.")
    if name not in _STATE_DTYPES:
        raise ValueError(f"state_dtype must be one of {', '.join(_STATE_DTYPES)}, not {dtype!r}")
    return name


def device_name(device: object) -> str | None:
    """For a `state_device`."""
    if device is not None and str(device).strip().lower() != "cpu":
        raise ValueError(
            f'state_device must be "cpu", or None for the parameter\'s, not {device!r}'
        )
    return None if device is None else "cpu"


def seed_of(group: Group) -> int:
    seed: int = group.get("seed", 0)
    if not isinstance(seed, (int, Integral)) or not 0 <= seed < 2**64:
        raise ValueError(f"seed must be an int from 0 to 2**64 - 1, not {seed!r}")
    return seed


def master_bits_of(group: Group) -> int:
    bits: int = group.get("master_bits", 32)
    if bits not in (24, 32):
        raise ValueError(f"master_bits must be 24 or 32, not {bits!r}")
    return bits


def check_options(group: Group) -> None:
    """What no update could run with."""
    for name in _SWITCHES:
        # The string "False", as a config file may give it, would switch the option on.
        if group.get(name) not in (True, False, None):
            raise TypeError(f"{name} must be True or False, not {group[name]!r}")
    if group.get("differentiable"):
        raise ValueError(
            "differentiable=True is not possible: autograd cannot see inside a fused kernel"
        )
    seed_of(group)
    master_bits_of(group)
    dtype_name(group.get("state_dtype"))
    if device_name(group.get("state_device")) and group.get("capturable"):
        raise ValueError(
            "state on the host cannot be captured in a CUDA graph; drop one of the two"
        )


def check_choice(group: Group) -> None:
    """What would run, but cannot be what was meant. A checkpoint is not held to this."""
    state_dtype = dtype_name(group.get("state_dtype"))
    if state_dtype == "float16":
        warnings.warn(
            "in float16 the second moment of a gradient below 0.005 rounds to zero, and the "
            "updates then grow without bound; state_dtype=torch.bfloat16 has the same size",
            stacklevel=2,
        )
    has_24_bits = group.get("master_bits") == 24
    if has_24_bits and not group.get("master_weights"):
        raise ValueError("master_bits=24 is the size of master weights; set master_weights=True")
    both = group.get("stochastic_rounding") and group.get("master_weights")
    if both and state_dtype != "bfloat16" and not has_24_bits:
        raise ValueError(
            "stochastic_rounding has nothing to round: master_weights keeps the weights exact. "
            "Drop one of them, or set state_dtype=torch.bfloat16 to round the moments"
        )
