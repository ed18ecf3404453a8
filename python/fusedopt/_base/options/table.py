"""Every option, once. A test holds the constructors and the manual to this table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ..._engine import Group
from . import numbers, polynomials, values


class Carried(Enum):
    """Whether a checkpoint's value replaces the optimizer's."""

    ALWAYS = auto()
    UNLESS_GIVEN = auto()  # How state is stored. What the user gives wins, and state is converted.
    NEVER = auto()  # How this process runs, which is no business of the one that saved.


class Option(NamedTuple):
    default: Any
    check: Callable[[str, Any], Any]  # Takes the name too. Returns the value in its usual form.
    carried: Carried = Carried.ALWAYS
    is_shared: bool = True  # Every optimizer takes it.
    affects_kernels: bool = True  # So it is read again on every step.
    # torch.distributed.checkpoint demands every key of a group from a checkpoint. So an option that
    # the first release lacked stays out of the groups while it has one of these values.
    unlisted: tuple[Any, ...] = ()


def _of_process(default: Any, check: Callable[[str, Any], Any], *unlisted: Any) -> Option:
    return Option(default, check, Carried.NEVER, affects_kernels=False, unlisted=unlisted)


def _of_some_rules(check: Callable[[str, Any], Any], without_it: Any = None) -> Option:
    """Each class has its own default. `without_it` is how those behave that lack the option."""
    return Option(without_it, check, is_shared=False)


OPTIONS = {
    "max_grad_norm": Option(None, numbers.norm_limit),
    "maximize": Option(False, values.switch),
    "seed": Option(0, values.seed),
    "ema_decay": Option(None, numbers.decay, unlisted=(None,)),
    "master_weights": Option(None, values.switch, Carried.UNLESS_GIVEN),
    "master_bits": Option(None, values.master_bits, Carried.UNLESS_GIVEN, unlisted=(None, 32)),
    "state_dtype": Option(None, values.state_dtype, Carried.UNLESS_GIVEN),
    "stochastic_rounding": Option(None, values.switch, Carried.UNLESS_GIVEN),
    "state_device": Option(None, values.host_or_none, Carried.NEVER, unlisted=(None,)),
    "grad_device": _of_process(None, values.host_or_none, None),
    "step_in_backward": _of_process(False, values.switch, False),
    "amp_scaling": _of_process(None, values.switch),
    "capturable": _of_process(False, values.switch),
    "foreach": _of_process(None, values.hint),
    "fused": _of_process(None, values.hint),
    "differentiable": _of_process(False, values.not_differentiable),
    "betas": _of_some_rules(numbers.betas),
    "eps": _of_some_rules(numbers.not_negative),
    "lr_decay": _of_some_rules(numbers.not_negative),
    "initial_accumulator_value": _of_some_rules(numbers.not_negative),
    "momentum": _of_some_rules(numbers.not_negative),
    "dampening": _of_some_rules(numbers.not_negative),
    "nesterov": _of_some_rules(values.switch),
    "wd_after_momentum": _of_some_rules(values.switch, False),
    "ns_coefficients": _of_some_rules(polynomials.coefficients),
    "ns_steps": _of_some_rules(polynomials.steps),
    "adjust_lr_fn": _of_some_rules(polynomials.rate_rule),
    "use_muon": _of_some_rules(values.switch),
    "flatten": _of_some_rules(values.switch),
    "row_parts": _of_some_rules(polynomials.parts),
    "always_adapt": _of_some_rules(values.switch),
    "amsgrad": _of_some_rules(values.switch, False),
    "bias_correction": _of_some_rules(values.switch),
    "decoupled_weight_decay": _of_some_rules(values.switch),
    "eps_inside_sqrt": _of_some_rules(values.switch, False),
    "grad_averaging": _of_some_rules(values.switch, True),
}
TENSOR_OPTIONS = {"lr", "betas", "ema_decay"}  # The kernels can read these on a GPU.
_CHECKS = {name: option.check for name, option in OPTIONS.items()}


def options_among(arguments: dict[str, Any], only_if_set: Sequence[str] = ()) -> dict[str, Any]:
    """The options in a constructor's `locals()`, so that its signature is their only list."""
    left_out = {"self", "params", "__class__", *(k for k in only_if_set if not arguments[k])}
    left_out.update(
        name
        for name, each in OPTIONS.items()
        if each.unlisted and arguments.get(name) is each.default
    )
    return {key: value for key, value in arguments.items() if key not in left_out}


def checked(group: Group, warn: numbers.Warn = None) -> Group:
    """A copy with each option in its usual form. The rate is left to `numbers.scheduled`."""
    result = {key: _CHECKS[key](key, v) if key in _CHECKS else v for key, v in group.items()}
    decay = numbers.on_host(group["weight_decay"])
    result["weight_decay"] = numbers.scheduled("weight_decay", decay, warn)
    return result


def check_values(group: Group, warn: numbers.Warn = None) -> Group:
    """Unlike the check on each step, this one also reads values that are on a GPU."""
    numbers.scheduled("lr", numbers.on_host(group["lr"]), warn)
    return checked({k: numbers.on_host(v) for k, v in group.items() if k != "params"}, warn)
