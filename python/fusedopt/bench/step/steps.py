"""The kinds of step that are timed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

LR = 1e-3
BETAS = (0.9, 0.999)
WEIGHT_DECAY = 0.1
MOMENTUM = 0.9
EMA_DECAY = 0.999
# About the size of a clipped gradient. With a tiny eps Adam ignores the gradient's scale, and the
# check could hardly tell a clipped step from a plain one.
EPS = 1e-4

HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    "AdamW": {"lr": LR, "weight_decay": WEIGHT_DECAY, "betas": BETAS, "eps": EPS},
    "LAMB": {"lr": LR, "weight_decay": WEIGHT_DECAY, "betas": BETAS, "eps": EPS},
    "Lion": {"lr": LR, "weight_decay": WEIGHT_DECAY, "betas": BETAS},
    "Adagrad": {"lr": LR, "weight_decay": WEIGHT_DECAY, "eps": EPS},
    "SGD": {"lr": LR, "weight_decay": WEIGHT_DECAY, "momentum": MOMENTUM},
}


@dataclass(frozen=True)
class Step:
    name: str
    bytes_moved: float  # Per parameter, at the least.
    bytes_held: float  # Per parameter, with its gradient and state.
    dtype: torch.dtype = torch.float32
    rule: str = "AdamW"
    max_grad_norm: float | None = None
    storage: dict[str, Any] = field(default_factory=dict)  # As fusedopt's keywords.
    by_default: bool = True

    @property
    def lamb(self) -> bool:
        return self.rule == "LAMB"

    @property
    def master_weights(self) -> bool:
        return bool(self.storage.get("master_weights"))

    @property
    def averages(self) -> bool:
        return "ema_decay" in self.storage

    @property
    def coded(self) -> bool:
        return self.storage.get("state_dtype") == "int8"


def _layout(name: str, moved: float, held: float, dtype: torch.dtype, **storage: object) -> Step:
    """A rarer way to store AdamW's tensors, timed only on request."""
    return Step(name, moved, held, dtype, storage=storage, by_default=False)


_BF16 = torch.bfloat16
_MASTER: dict[str, Any] = {"master_weights": True}
_MASTER24: dict[str, Any] = {**_MASTER, "master_bits": 24}
_NEAREST: dict[str, Any] = {"stochastic_rounding": False}
_STOCHASTIC: dict[str, Any] = {"stochastic_rounding": True}
_M16: dict[str, Any] = {"state_dtype": "bfloat16"}
_INT8: dict[str, Any] = {"state_dtype": "int8"}
_OF_ONE = ("Lion", "SGD", "Adagrad")  # The rules that have one moment.

STEPS = {
    step.name: step
    for step in [
        Step("adamw", 28, 16),
        Step("adamw-clip", 32, 16, max_grad_norm=1.0),
        Step("adamw-bf16", 14, 8, _BF16),
        Step("adamw-master", 26, 14, _BF16, storage=_MASTER),
        Step("lamb", 44, 16, rule="LAMB", max_grad_norm=1.0),
        Step("lamb-noclip", 40, 16, rule="LAMB"),
        Step("lamb-bf16", 22, 8, _BF16, rule="LAMB", max_grad_norm=1.0),
        Step("lion", 20, 12, rule="Lion"),
        Step("adagrad", 20, 12, rule="Adagrad"),
        Step("sgd", 20, 12, rule="SGD"),
        Step("adamw-ema", 36, 20, storage={"ema_decay": EMA_DECAY}),
        *(Step(f"{rule.lower()}-int8", 8.06, 5.06, _BF16, rule, storage=_INT8) for rule in _OF_ONE),
        Step("adamw-int8-stochastic", 10.06, 6.06, _BF16, storage=_INT8 | _STOCHASTIC),
        Step("adamw-int8-master24", 12.06, 7.06, _BF16, storage=_INT8 | _MASTER24),
        Step("adamw-int8-master", 14.06, 8.06, _BF16, storage=_INT8 | _MASTER),
        Step("adamw-master-m16-stochastic", 18, 10, _BF16, storage=_MASTER | _M16 | _STOCHASTIC),
        _layout("adamw-master-m16", 18, 10, _BF16, **_MASTER, **_M16),
        _layout("adamw-bf16-stochastic", 14, 8, _BF16, **_STOCHASTIC),
        _layout("adamw-bf16-nearest", 14, 8, _BF16, **_NEAREST),
        _layout(
            "adamw-int8-master24-nearest", 12.06, 7.06, _BF16, **_INT8, **_MASTER24, **_NEAREST
        ),
        Step("lion-bf16", 10, 6, _BF16, rule="Lion", by_default=False),
        Step("sgd-bf16", 10, 6, _BF16, rule="SGD", by_default=False),
        *(
            Step(
                f"{rule.lower()}-int8-master24",
                10.06,
                6.06,
                _BF16,
                rule,
                storage=_INT8 | _MASTER24,
                by_default=False,
            )
            for rule in _OF_ONE
        ),
        _layout("adamw-bf16-m32", 22, 12, _BF16, state_dtype="float32"),
        _layout("adamw-fp16", 22, 12, torch.float16),
        _layout("adamw-m16", 20, 12, torch.float32, **_M16),
        _layout("adamw-m16-stochastic", 20, 12, torch.float32, **_M16, **_STOCHASTIC),
    ]
}
