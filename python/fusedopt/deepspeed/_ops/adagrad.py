"""cpu_adagrad. Its rate does not decay, and its sum is called exp_avg_sq."""

from __future__ import annotations

from torch import Tensor

from ..._engine import Scalar, Scheme, Settings, rules
from .._kernels import update
from .._recognition import version_key
from .base import Op, check_copy, host_decay, write_copy

_SCHEME = Scheme(("exp_avg_sq",), count_key=None)


class CpuAdagradOp(Op):
    name = "cpu_adagrad"

    def __init__(self, version: str) -> None:
        super().__init__(version)
        # Those releases divide the gradient without its decay by the root of a sum that has it.
        self.decay_in_sum_only = version_key(version) < version_key("0.19.8")

    def create_adagrad(
        self, optimizer: int, lr: Scalar, eps: float, weight_decay: float, should_log: bool, /
    ) -> int:
        return 0  # It all comes again with every update.

    def destroy_adagrad(self, optimizer: int, /) -> int:
        return 0

    def adagrad_update_copy(
        self,
        optimizer: int,
        step: int,
        lr: Scalar,
        eps: float,
        weight_decay: float,
        param: Tensor,
        grad: Tensor,
        exp_avg_sq: Tensor,
        copy: Tensor | None = None,
        /,
    ) -> int:
        check_copy(param, copy)
        columns = {"param": [param], "grad": [grad], "exp_avg_sq": [exp_avg_sq]}
        update(lr, self.settings(eps, weight_decay), columns)
        write_copy(param, copy)
        return 0

    adagrad_update = adagrad_update_copy  # Without the last argument.

    def settings(self, eps: float, decay: float) -> Settings:
        return rules.ADAGRAD.settings(
            _SCHEME,
            eps=float(eps),
            weight_decay=host_decay(decay),
            decay_in_sum_only=float(self.decay_in_sum_only),
        )
