"""The list of update rules."""

import math

from .settings import Rule

ADAM = Rule(
    "adam",
    ("exp_avg", "exp_avg_sq"),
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
    optional_moments=("max_exp_avg_sq",),
)
LAMB = Rule(
    "lamb", ADAM.moments, {**ADAM.numbers, "min_ratio": 0.0, "max_ratio": math.inf}, layerwise=True
)
LION = Rule(
    "lion",
    ("exp_avg",),
    # DeepSpeed's ops move a weight even where the sign is of zero.
    {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0, "sign_of_zero": 0.0},
)
ADAGRAD = Rule(
    "adagrad",
    ("sum",),
    # Older releases of DeepSpeed keep the decay out of the numerator.
    {"lr_decay": 0.0, "eps": 1e-10, "weight_decay": 0.0, "decay_in_sum_only": 0.0},
)

ALL = [rule for rule in list(globals().values()) if isinstance(rule, Rule)]
