"""What DeepSpeed gets in place of its compiled modules. It passes every argument by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NoReturn

from torch import Tensor

from .._engine import Group, Scalar, Settings
from ._kernels import ADAM, LAMB, adam_settings, divisor_for, is_16_bit_copy, lamb_settings, update
from ._switch import VARIABLE


class Op:
    name: ClassVar[str]

    def __getattr__(self, function: str) -> NoReturn:
        raise AttributeError(
            f"fusedopt serves DeepSpeed's {self.name} op, but not its function {function}. "
            f"Run with {VARIABLE}=0 to have DeepSpeed compile its own."
        )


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
        group = _group(lr, beta1, beta2, eps, weight_decay, bias_correction)
        columns = dict(zip(("grad", "param", "exp_avg", "exp_avg_sq"), tensor_lists))
        update(ADAM, lr, adam_settings(group, step, decoupled), columns)


class CpuAdamOp(Op):
    """Functions that return an int return 0 for success."""

    name = "cpu_adam"

    def __init__(self) -> None:
        self._decoupled: dict[int, bool] = {}

    def create_adam(
        self,
        optimizer: int,
        lr: Scalar,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled: bool,
        should_log: bool,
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
            optimizer, _group(lr, beta1, beta2, eps, weight_decay, bias_correction), step
        )
        columns = _columns(param, grad, exp_avg, exp_avg_sq, copy)
        update(ADAM, lr, settings, columns, divisor_for(grad_factor))
        return 0

    # These are the same function without its last arguments.
    adam_update = adam_update_scaled = adam_update_scaled_copy

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_copy_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        """Pieces may start anywhere, since no result depends on it. This keeps them aligned."""
        return 64

    def settings(self, optimizer: int, group: Group, step: float) -> Settings:
        if optimizer not in self._decoupled:
            raise RuntimeError(f"cpu_adam has no optimizer {optimizer}; create_adam makes one")
        return adam_settings(group, step, self._decoupled[optimizer])


class FusedLambOp(Op):
    name = "fused_lamb"

    def lamb(
        self,
        param: Tensor,
        copy: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        grad: Tensor,
        lr: Scalar,
        beta1: float,
        beta2: float,
        max_coeff: float,
        min_coeff: float,
        eps: float,
        grad_scale: Scalar,
        step: int,
        eps_mode: int,
        bias_correction: int,
        weight_decay: float,
        /,
    ) -> Tensor | None:
        """Returns the trust ratio."""
        group = _group(lr, beta1, beta2, eps, weight_decay, bias_correction)
        group.update(max_coeff=max_coeff, min_coeff=min_coeff)
        columns = _columns(param, grad, exp_avg, exp_avg_sq, copy if is_16_bit_copy(copy) else None)
        return update(
            LAMB, lr, lamb_settings(group, step, eps_mode), columns, grad_scale
        ).trust_ratios


def _group(
    lr: Scalar, beta1: float, beta2: float, eps: float, weight_decay: float, bias_correction: int
) -> Group:
    return {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "bias_correction": bias_correction,
    }


def _columns(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, copy: Tensor | None
) -> dict[str, list[Tensor]]:
    columns = {"param": [param], "grad": [grad], "exp_avg": [exp_avg], "exp_avg_sq": [exp_avg_sq]}
    return columns if copy is None else {**columns, "mirror": [copy]}
