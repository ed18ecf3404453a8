"""The list of update rules."""

import math
from collections.abc import Mapping

from .settings import Moment, Rule

_M, _V = Moment("exp_avg"), Moment("exp_avg_sq", is_of_squares=True)

ADAM = Rule(
    "Adam",
    (_M, _V, Moment("max_exp_avg_sq", is_of_squares=True, switch="amsgrad")),
    {
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "decoupled": 1.0,  # 0 adds the decay to the gradient instead.
        "grad_averaging": 1.0,  # 0 weighs the gradient by 1 instead of 1 - beta1.
        "correct_moments": 1.0,  # Adam's bias correction.
        "correct_rate": 0.0,  # DeepSpeed's LAMB leaves the moments biased, and scales lr.
        "eps_inside_sqrt": 0.0,
    },
    marks=("betas", "eps"),
    code_keys=("exp_avg_codes", "exp_avg_sq_codes"),
)
LAMB = Rule(
    "LAMB",
    (_M, _V),
    {**ADAM.numbers, "min_ratio": 0.0, "max_ratio": math.inf},
    marks=(*ADAM.marks, "always_adapt", "grad_averaging", "max_coeff"),
    code_keys=ADAM.code_keys,
    layerwise=True,
)
LION = Rule(
    "Lion",
    (_M,),
    # DeepSpeed's ops move a weight even where the sign is of zero.
    {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0, "sign_of_zero": 0.0},
    marks=("betas",),
    code_keys=("exp_avg_log_codes",),
    count_if_unknown=0,
)
ADAGRAD = Rule(
    "Adagrad",
    (Moment("sum", is_of_squares=True, first="initial_accumulator_value"),),
    # Older releases of DeepSpeed keep the decay out of the numerator.
    {"lr_decay": 0.0, "eps": 1e-10, "weight_decay": 0.0, "decay_in_sum_only": 0.0},
    marks=("eps", "lr_decay"),
    code_keys=("sum_codes",),
    takes_sparse=True,
)
SGD = Rule(
    "SGD",
    (Moment("momentum_buffer", switch="momentum", not_at_first="dampening"),),
    {
        "momentum": 0.0,
        "dampening": 0.0,
        "weight_decay": 0.0,
        "nesterov": 0.0,
        "decay_after_momentum": 0.0,  # Apex can keep the decay out of the buffer.
    },
    marks=("momentum", "dampening", "nesterov"),
    code_keys=("momentum_buffer_codes",),
    count_if_unknown=1,
    takes_sparse=True,
)
MUON = Rule(
    "Muon",
    (Moment("momentum_buffer"),),
    {"momentum": 0.95, "nesterov": 1.0},
    marks=("momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn"),
    code_keys=SGD.code_keys,
    count_if_unknown=0,
    has_stages=True,
)

ALL = [rule for rule in list(globals().values()) if isinstance(rule, Rule)]


def marked_by(group: Mapping[str, object]) -> Rule:
    """The rule of a group whose optimizer is not at hand, as in a checkpoint."""
    if group.get("use_muon") is not None and not group["use_muon"]:
        return ADAM
    if group.get("use_muon"):
        return MUON
    return max(ALL, key=lambda rule: (sum(mark in group for mark in rule.marks), -len(rule.marks)))
