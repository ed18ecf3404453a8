"""Tells the user what is lost when a framework swaps their fusedopt optimizer for DeepSpeed's.

Under offload, Accelerate and Trainer build one of DeepSpeed's classes for the CPU on the groups of
the optimizer that they were given, whatever its rule. The groups still say what was asked for.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from typing import Any

_OUR_MARK = "fusedopt_format"  # Every group of a fusedopt optimizer has this key.
_RULES = {"cpu_adam": "Adam", "cpu_lion": "Lion", "cpu_adagrad": "Adagrad"}
# DeepSpeed's classes take these, or make them needless: ZeRO keeps master weights of its own, and
# has the state and the gradients on the host. Any other option that is set is lost.
_NO_LOSS = {
    *("betas", "eps", "bias_correction", "decoupled_weight_decay"),
    *("master_weights", "master_bits", "stochastic_rounding", "seed"),
    *("state_device", "grad_device", "amp_scaling", "capturable", "foreach", "fused"),
}


def warn_when_built_on_our_groups(kind: Any, op: str) -> None:
    if op not in _RULES:
        return
    own_init = kind.__init__

    @functools.wraps(own_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        given = args[0] if args else kwargs.get("model_params")
        # Copies, because the constructor adds its own defaults to them.
        groups = [dict(g) for g in given if _is_ours(g)] if isinstance(given, list) else []
        own_init(self, *args, **kwargs)
        losses = dict.fromkeys(loss for group in groups for loss in _losses(group, self, op))
        if losses:
            logging.getLogger("fusedopt").warning(
                "fusedopt: your optimizer was replaced by %s, as Trainer and Accelerate do under "
                'offload. That drops %s. Name the rule under "optimizer" in the DeepSpeed config '
                'and clip with its "gradient_clipping", or keep your optimizer with '
                '"zero_force_ds_cpu_optimizer": false.',
                kind.__name__,
                ", ".join(losses),
            )

    kind.__init__ = init


def _is_ours(group: object) -> bool:
    return isinstance(group, dict) and _OUR_MARK in group


def _losses(group: dict[str, Any], replacement: Any, op: str) -> Iterator[str]:
    from .._base import OPTIONS  # The group's optimizer has imported both.
    from .._engine import rules

    rule = rules.marked_by(group).name
    if rule != _RULES[op]:
        yield f"the {rule} rule (for {_RULES[op]}'s)"
    elif rule == "Adam" and group["weight_decay"]:
        decoupled = bool(group.get("decoupled_weight_decay", True))
        if decoupled != bool(replacement.adam_w_mode):
            yield f"decoupled_weight_decay={decoupled}"
    for name in sorted(group.keys() & OPTIONS.keys() - _NO_LOSS):
        if group[name] and group[name] != OPTIONS[name].default:
            yield f"{name}={group[name]}"
