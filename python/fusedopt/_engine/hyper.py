"""A parameter group's settings in the form that the native backends read, by position."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

Scalar = float | Tensor

# Where the bias corrections go. These are the values of Correction in csrc/core/table.h.
CORRECT_NOTHING, CORRECT_MOMENTS, CORRECT_STEP_SIZE = range(3)

_ROUNDING_OF_A_RATE = 1e-9


class Hyper(NamedTuple):
    """The numbers of an update. csrc/core/rules has the formulas."""

    lr: Scalar
    beta1: Scalar
    beta2: Scalar
    step: Scalar = 1.0  # The count, this step included, where tensors keep none of their own.
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = math.inf
    min_ratio: float = 0.0  # Bounds on a layer-wise rule's trust ratio.
    max_ratio: float = math.inf
    seed: int = 0
    correction: int = CORRECT_MOMENTS
    decoupled: bool = True  # False adds the decay to the gradient instead.
    maximize: bool = False
    grad_averaging: bool = True  # False weighs the gradient by 1 instead of 1 - beta1.
    eps_inside_sqrt: bool = False
    clips: bool = False  # Asks for the gradient norm, which even an infinite limit may do.


class Storage(NamedTuple):
    """The options that decide what state a parameter has, and how stores round."""

    amsgrad: bool = False
    master_weights: bool = False
    stochastic_rounding: bool = False
    own_step: bool = True  # False takes the count from Hyper.step.
    mirror: bool = False  # Also writes each float32 parameter to a 16-bit copy.
    state_dtype: torch.dtype | None = None


def checked(hyper: Hyper) -> Hyper:
    """Refuses numbers out of range, and turns all but tensors on a GPU into floats.

    Schedulers change them between steps, so this runs on every step. A value on a GPU is taken on
    trust, since looking at it would wait for the device.
    """
    lr, beta1, beta2, _, eps, decay, max_norm = hyper[:7]
    if (
        type(lr)
        is type(beta1)
        is type(beta2)
        is type(eps)
        is type(decay)
        is type(max_norm)
        is float
        and 0.0 <= lr < math.inf
        and 0.0 <= beta1 < 1.0
        and 0.0 <= beta2 < 1.0
        and 0.0 <= eps < math.inf
        and 0.0 <= decay < math.inf
        and max_norm > 0.0
    ):
        return hyper
    max_norm = _number("max_grad_norm", max_norm)
    if not max_norm > 0.0:
        raise ValueError(f"max_grad_norm must be above 0, or None for no clipping, not {max_norm}")
    return hyper._replace(
        lr=_rate(lr),
        beta1=_scalar_below(1.0, "betas[0]", beta1),
        beta2=_scalar_below(1.0, "betas[1]", beta2),
        eps=_number_below(math.inf, "eps", eps),
        weight_decay=_number_below(math.inf, "weight_decay", decay),
        max_grad_norm=max_norm,
    )


def _rate(value: Any) -> Scalar:
    """A schedule that ends at zero can round to just below it, as LinearLR often does."""
    on_gpu = isinstance(value, Tensor) and value.is_cuda
    if not on_gpu and -_ROUNDING_OF_A_RATE < _number("lr", value) < 0.0:
        return 0.0
    return _scalar_below(math.inf, "lr", value)


def _scalar_below(limit: float, name: str, value: Any) -> Scalar:
    if isinstance(value, Tensor) and value.is_cuda and _is_one_real(value):
        return value
    return _number_below(limit, name, value)


def _number_below(limit: float, name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0.0 <= number < limit:
        upper = "finite" if limit == math.inf else f"below {limit:g}"
        raise ValueError(f"{name} must be at least 0 and {upper}, not {number}")
    return number


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor):
        if not _is_one_real(value):
            raise ValueError(
                f"a tensor {name} must hold one real number, "
                f"not {value.dtype} of shape {tuple(value.shape)}"
            )
        return float(value.item())
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} {value!r}")
    return float(value)


def _is_one_real(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and not tensor.is_complex()
