"""Undoes one float32 step of AdamW with bias correction, as SuperOffload does after an overflow.

    p <- (p + lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)) / (1 - lr * wd)
    m <- (m - (1 - beta1) * g) / beta1
    v <- max(0, (v - (1 - beta2) * g^2) / beta2)

As in DeepSpeed, a weight that does not come out finite becomes 0.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._signals import signals_deferred

# So that the ten passes over a piece stay in a core's cache.
_ELEMENTS_PER_THREAD = 1 << 16


@signals_deferred()
def roll_back(
    tensors: tuple[Tensor, ...],
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
) -> None:
    """`tensors` are the parameter, its gradient and the two moments."""
    _check(tensors)
    # As tensors, since Python's own floats raise where DeepSpeed's give an infinity.
    beta = torch.tensor((beta1, beta2), dtype=torch.float64)
    correction1, correction2 = 1 - beta**step
    root = correction2.sqrt()
    inner_eps, step_size = float(eps * root), float(lr * root / correction1)
    undo_decay = float(1 / beta.new_tensor(1 - lr * decay))
    undo1, undo2 = beta.reciprocal().tolist()

    flats = [tensor.detach().reshape(-1) for tensor in tensors]
    length = _ELEMENTS_PER_THREAD * torch.get_num_threads()
    scratch = flats[0].new_empty(min(length, len(flats[0])))
    for p, g, m, v in zip(*(flat.data.split(length) for flat in flats)):
        denominator = torch.sqrt(v, out=scratch[: len(v)]).add_(inner_eps)
        p.addcdiv_(m, denominator, value=step_size).mul_(undo_decay).nan_to_num_(0, 0, 0)
        m.sub_(g, alpha=1 - beta1).mul_(undo1)
        v.addcmul_(g, g, value=beta2 - 1).mul_(undo2).clamp_(min=0)
    for tensor, flat in zip(tensors, flats):
        if flat.data_ptr() != tensor.data_ptr():
            tensor.data.copy_(flat.view(tensor.shape))


def _check(tensors: tuple[Tensor, ...]) -> None:
    for role, tensor in zip(("parameter", "gradient", "exp_avg", "exp_avg_sq"), tensors):
        found = tensor.dtype, tensor.numel(), tensor.device.type
        if found != (torch.float32, tensors[0].numel(), "cpu"):
            raise RuntimeError(
                "adam_rollback takes float32 tensors of one size on the CPU, but the "
                f"{role} has {tensor.numel()} elements of {tensor.dtype} on {tensor.device}."
            )
