"""fused_adam and cpu_adam."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._engine import Scalar, Scheme, Settings, rules
from .._kernels import update
from .._recognition import version_key
from .base import Op, check_copy, host_decay, write_copy
from .rollback import undo_step

SCHEME = Scheme(rules.ADAM.keys, count_key=None)  # DeepSpeed counts steps itself, in Python.


def adam_settings(
    step: Any, betas: Sequence[float], eps: float, decay: float, corrects: object, decoupled: object
) -> Settings:
    beta1, beta2 = betas
    return rules.ADAM.settings(
        SCHEME,
        count=float(step),
        beta1=float(beta1),
        beta2=float(beta2),
        eps=float(eps),
        weight_decay=float(decay or 0),
        correct_moments=float(bool(corrects)),
        decoupled=float(bool(decoupled)),
    )


def divisor_for(factor: float) -> float:
    """cpu_adam multiplies gradients by its scale, and fusedopt's kernels divide."""
    return 1.0 / factor if factor else float("inf")


def columns_for(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, copy: Tensor | None
) -> dict[str, list[Tensor]]:
    columns = {"param": [param], "grad": [grad], "exp_avg": [exp_avg], "exp_avg_sq": [exp_avg_sq]}
    return columns if copy is None else {**columns, "mirror": [copy]}


def take_first_step(param: Tensor, lr: float) -> None:
    """With torch's defaults for AdamW. `fusedopt.info` checks a torch that lacks our classes so."""
    assert param.grad is not None
    settings = adam_settings(1, (0.9, 0.999), 1e-8, 0.01, corrects=True, decoupled=True)
    exp_avg, exp_avg_sq = param.new_zeros(2, *param.shape)
    update(lr, settings, columns_for(param, param.grad, exp_avg, exp_avg_sq, None))


class FusedAdamOp(Op):
    name = "fused_adam"

    def multi_tensor_adam(
        self,
        chunk_size: int,
        noop_flag: Tensor,  # DeepSpeed's kernel ignores it too.
        tensor_lists: Sequence[list[Tensor]],
        lr: Scalar,
        beta1: float,
        beta2: float,
        eps: float,
        step: int,
        decoupled: int,
        bias_correction: int,
        weight_decay: float,
        /,
    ) -> None:
        grads, params, exp_avg, exp_avg_sq = tensor_lists
        columns = {"param": params, "grad": grads, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        settings = adam_settings(
            step, (beta1, beta2), eps, weight_decay, bias_correction, decoupled
        )
        update(lr, settings, columns)


class CpuAdamOp(Op):
    name = "cpu_adam"

    def __init__(self, version: str) -> None:
        super().__init__(version)
        self._decoupled: dict[int, bool] = {}
        # Their ZeRO passes only the first of the fp16 weights, and the op writes on from there.
        self._copy_may_be_a_start = version_key(version) < version_key("0.5.9")

    def create_adam(
        self,
        optimizer: int,
        lr: Scalar,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled: bool,
        should_log: bool = False,  # From 0.4.2.
        /,
    ) -> int:
        self._decoupled[optimizer] = decoupled  # The rest comes again with every update.
        return 0

    def destroy_adam(self, optimizer: int, /) -> int:
        self._decoupled.pop(optimizer, None)
        return 0

    def adam_update_scaled_copy(
        self,
        optimizer: int,
        step: int,
        lr: Scalar,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        grad_factor: float = 1.0,
        copy: Tensor | None = None,
        /,
    ) -> int:
        settings = self.settings(
            optimizer, step, (beta1, beta2), eps, weight_decay, bias_correction
        )
        columns = columns_for(param, grad, exp_avg, exp_avg_sq, copy)
        update(lr, settings, columns, divisor_for(grad_factor))
        return 0

    # These are the same function without its last arguments.
    adam_update = adam_update_scaled = adam_update_scaled_copy

    def adam_update_copy(
        self,
        optimizer: int,
        step: int,
        lr: Scalar,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        copy: Tensor,
        /,
    ) -> int:
        if self._copy_may_be_a_start and copy.dim() == 0:
            with contextlib.suppress(RuntimeError):  # Too little follows it, as the check will say.
                copy = copy.as_strided((param.numel(),), (1,))
        check_copy(param, copy)
        numbers = optimizer, step, lr, beta1, beta2, eps, weight_decay, bias_correction
        self.adam_update(*numbers, param, grad, exp_avg, exp_avg_sq)
        write_copy(param, copy)
        return 0

    def adam_rollback(
        self,
        optimizer: int,
        step: int,
        lr: Scalar,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,  # DeepSpeed's ignores it too.
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        /,
    ) -> int:
        numbers = [float(each) for each in (step, lr, beta1, beta2, eps, weight_decay)]
        undo_step((param, grad, exp_avg, exp_avg_sq), numbers)
        return 0

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_copy_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        """Pieces may start anywhere, since no result depends on it. This keeps them aligned."""
        return 64

    def settings(
        self,
        optimizer: int,
        step: float,
        betas: Sequence[float],
        eps: float,
        decay: float,
        corrects: object,
    ) -> Settings:
        if optimizer not in self._decoupled:
            raise RuntimeError(f"cpu_adam has no optimizer {optimizer}; create_adam makes one")
        decoupled = self._decoupled[optimizer]
        return adam_settings(step, betas, eps, host_decay(decay), corrects, decoupled)
