"""Compares one step with the update rule in float64, so that no wrong step gets a time.

The rules act element by element, apart from their norms. So the norms are taken over everything,
and the results are compared on a sample of each tensor that includes both of its ends.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.optim.optimizer import Optimizer

from .steps import BETAS, EPS, LR, WEIGHT_DECAY, Step

_SAMPLES_PER_TENSOR = 512
_CHUNK = 1 << 22  # Bounds the memory of the norms.
_TOLERANCE = 1e-3  # Of the change that a step makes, beyond the rounding of the stored value.
_DEEPSPEED_RATIO_LIMITS = (0.01, 10.0)
_CHECKED = ("parameter", "exp_avg", "exp_avg_sq")

Tensors = tuple[torch.Tensor, ...]  # Those of _CHECKED, then the gradient.


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class _Rule:
    count: int
    clip_factor: float
    corrects_moments: bool

    def apply(self, tensors: Iterable[torch.Tensor]) -> Tensors:
        """Returns the update and the new moments."""
        p, m, v, g = (tensor.double() for tensor in tensors)
        g = g * self.clip_factor
        m = BETAS[0] * m + (1 - BETAS[0]) * g
        v = BETAS[1] * v + (1 - BETAS[1]) * g * g
        c1, c2 = self._corrections() if self.corrects_moments else (1.0, 1.0)
        return (m / c1) / ((v / c2).sqrt() + EPS) + WEIGHT_DECAY * p, m, v

    def trust_factor(self, tensors: Tensors) -> torch.Tensor:
        chunks = zip(*(tensor.split(_CHUNK) for tensor in tensors), strict=True)
        ratio = _norm(tensors[0].split(_CHUNK)) / _norm(self.apply(chunk)[0] for chunk in chunks)
        if self.corrects_moments:
            return ratio
        c1, c2 = self._corrections()
        return ratio.clamp(*_DEEPSPEED_RATIO_LIMITS) * float(c2**0.5 / c1)

    def _corrections(self) -> tuple[float, float]:
        return 1 - BETAS[0] ** self.count, 1 - BETAS[1] ** self.count


@torch.no_grad()
def take_checked_step(
    take_step: Callable[[], object],
    optimizer: Optimizer,
    step: Step,
    count: int,
    corrects_moments: bool = True,
) -> None:
    """Takes step number `count`, which must not be the first, and raises if it is wrong."""
    model = _flat_tensors(optimizer)
    clip_factor = 1.0
    if step.max_grad_norm is not None:
        norm = _norm(chunk for *_, gradient in model for chunk in gradient.split(_CHUNK)).item()
        clip_factor = min(1.0, step.max_grad_norm / (norm + 1e-6))
    rule = _Rule(count, clip_factor, corrects_moments or not step.lamb)

    picks = [_spread(tensors[0]) for tensors in model]
    before = _sample(model, picks)
    update, *moments = rule.apply(before)
    if step.lamb:
        factors = (rule.trust_factor(tensors).expand(_SAMPLES_PER_TENSOR) for tensors in model)
        update *= torch.cat(list(factors))
    expected = (before[0].double() - LR * update, *moments)

    take_step()

    after = _sample(_flat_tensors(optimizer), picks)
    for name, old, new, right in zip(_CHECKED, before, after, expected, strict=False):
        change = (right - old).abs()
        rounding = torch.finfo(new.dtype).eps * (old.abs() + right.abs() + change)
        close = (new - right).abs() <= rounding + _TOLERANCE * (change + change.mean())
        if not close.all():
            at = int(close.logical_not().nonzero()[0])
            raise WrongResult(
                f"{name} of tensor {at // _SAMPLES_PER_TENSOR} went from {old[at].item():.7g} "
                f"to {new[at].item():.7g}, not to {right[at].item():.7g}"
            )


def _flat_tensors(optimizer: Optimizer) -> list[Tensors]:
    model = []
    for param in optimizer.param_groups[0]["params"]:
        state = optimizer.state[param]
        tensors = (param, state["exp_avg"], state["exp_avg_sq"], param.grad)
        model.append(tuple(tensor.view(-1) for tensor in tensors))
    return model


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    ranks = torch.arange(_SAMPLES_PER_TENSOR, device=tensor.device)
    return ranks * (tensor.numel() - 1) // (_SAMPLES_PER_TENSOR - 1)


def _sample(model: list[Tensors], picks: list[torch.Tensor]) -> Tensors:
    return tuple(
        torch.cat([tensor[pick] for tensor, pick in zip(column, picks, strict=True)])
        for column in zip(*model, strict=True)
    )


def _norm(chunks: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.stack([chunk.double().square().sum() for chunk in chunks]).sum().sqrt()
