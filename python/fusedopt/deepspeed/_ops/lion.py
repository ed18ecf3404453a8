"""fused_lion and cpu_lion. Where Lion would stay put, one moves a weight up and the other down."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..._engine import Scalar, Scheme, Settings, rules
from .._kernels import update
from .base import Op, check_copy, host_decay, write_copy

_SCHEME = Scheme(("exp_avg",), count_key=None)


def _settings(betas: Sequence[float], decay: float, sign_of_zero: float) -> Settings:
    beta1, beta2 = map(float, betas)
    return rules.LION.settings(
        _SCHEME, beta1=beta1, beta2=beta2, weight_decay=decay, sign_of_zero=sign_of_zero
    )


class FusedLionOp(Op):
    name = "fused_lion"

    def multi_tensor_lion(
        self,
        chunk_size: int,
        noop_flag: Tensor,  # DeepSpeed's kernel ignores it too.
        tensor_lists: Sequence[list[Tensor]],
        lr: Scalar,
        beta1: float,
        beta2: float,
        step: int,
        weight_decay: float,
        /,
    ) -> None:
        grads, params, exp_avg = tensor_lists
        columns = {"param": params, "grad": grads, "exp_avg": exp_avg}
        update(lr, self.settings((beta1, beta2), weight_decay), columns)

    def settings(self, betas: Sequence[float], decay: float) -> Settings:
        return _settings(betas, float(decay or 0), sign_of_zero=-1.0)


class CpuLionOp(Op):
    name = "cpu_lion"

    def create_lion(
        self,
        optimizer: int,
        lr: Scalar,
        beta1: float,
        beta2: float,
        weight_decay: float,
        should_log: bool,
        /,
    ) -> int:
        return 0  # It all comes again with every update.

    def destroy_lion(self, optimizer: int, /) -> int:
        return 0

    def lion_update_copy(
        self,
        optimizer: int,
        step: int,
        lr: Scalar,
        beta1: float,
        beta2: float,
        weight_decay: float,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        copy: Tensor | None = None,
        /,
    ) -> int:
        check_copy(param, copy)
        columns = {"param": [param], "grad": [grad], "exp_avg": [exp_avg]}
        update(lr, self.settings((beta1, beta2), weight_decay), columns)
        write_copy(param, copy)
        return 0

    lion_update = lion_update_copy  # Without the last argument.

    def settings(self, betas: Sequence[float], decay: float) -> Settings:
        return _settings(betas, host_decay(decay), sign_of_zero=1.0)
