"""Refuses options of the wrong type, and combinations that make no sense."""

import warnings

import torch
from torch import Tensor

from .._engine.hyper import Hyper, checked
from .._engine.native import Group

_STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SWITCHES = (
    "always_adapt",
    "amp_scaling",
    "amsgrad",
    "bias_correction",
    "capturable",
    "decoupled_weight_decay",
    "master_weights",
    "maximize",
    "stochastic_rounding",
)


def check_options(group: Group) -> None:
    betas = group["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
    for name in _SWITCHES:
        # The string "False", as a config file may give it, would switch the option on.
        if group.get(name) not in (True, False, None):
            raise TypeError(f"{name} must be True or False, not {group[name]!r}")
    if group.get("differentiable"):
        raise ValueError(
            "differentiable=True is not possible: autograd cannot see inside a fused kernel"
        )
    seed = group.get("seed", 0)
    if not isinstance(seed, int) or not 0 <= seed < 2**64:
        raise ValueError(f"seed must be an int from 0 to 2**64 - 1, not {seed!r}")
    state_dtype = group.get("state_dtype")
    if state_dtype not in _STATE_DTYPES:
        raise ValueError(f"state_dtype must be one of {_STATE_DTYPES}, not {state_dtype!r}")
    if state_dtype == torch.float16:
        warnings.warn(
            "in float16 the second moment of a gradient below 0.005 rounds to zero, and the "
            "updates then grow without bound; state_dtype=torch.bfloat16 has the same size",
            stacklevel=2,
        )
    both = group.get("stochastic_rounding") and group.get("master_weights")
    if both and state_dtype != torch.bfloat16:
        raise ValueError(
            "stochastic_rounding has nothing to round: master_weights keeps the weights exact. "
            "Drop one of them, or set state_dtype=torch.bfloat16 to round the moments"
        )


def check_numbers(hyper: Hyper) -> None:
    """Unlike the check on each step, this one also reads values that are on a GPU."""
    lr, beta1, beta2 = (value.cpu() if isinstance(value, Tensor) else value for value in hyper[:3])
    checked(hyper._replace(lr=lr, beta1=beta1, beta2=beta2))


def check_capturable(groups: list[Group], hypers: list[Hyper]) -> None:
    for group, hyper in zip(groups, hypers, strict=True):
        if not group.get("capturable"):
            raise RuntimeError(
                "step() was called during a CUDA graph capture, but the optimizer was not made "
                "with capturable=True"
            )
        if any(isinstance(value, Tensor) and value.is_cpu for value in hyper[:4]):
            raise RuntimeError(
                "a CUDA graph cannot follow a tensor lr or beta that is on the CPU; "
                "make it on the parameters' device"
            )
        if any(param.is_cpu and param.grad is not None for param in group["params"]):
            raise RuntimeError("a CUDA graph cannot update parameters that are on the CPU")
