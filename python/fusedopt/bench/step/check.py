"""Compares one step with the update rule in float64, so that no wrong step gets a time.

The rules act element by element, apart from their norms. So the norms are taken over everything,
and the results are compared on a sample of each tensor that includes both of its ends.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.optim.optimizer import Optimizer

from .moments import Reader, read_moments
from .rules import RULES, Tensors, corrections
from .steps import EMA_DECAY, LR, Step

_SAMPLES_PER_TENSOR = 512
_CHUNK = 1 << 22  # Bounds the memory of the norms.
_TOLERANCE = 1e-3  # Of the change that a step makes, beyond the rounding of the stored value.
# An 8-bit moment may be off by these parts of itself and of the largest.
_CODE_TOLERANCES = (1 / 8, 1 / 32)
_DEEPSPEED_RATIO_LIMITS = (0.01, 10.0)
_CHECKED = ("parameter", "first moment", "second moment", "average")


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class _Reference:
    """Its methods take a parameter, its moments, and last its gradient."""

    step: Step
    count: int
    clip_factor: float
    corrects_moments: bool

    def apply(self, tensors: Iterable[torch.Tensor]) -> Tensors:
        p, *moments, g = (tensor.double() for tensor in tensors)
        count = self.count if self.corrects_moments else math.inf
        return RULES[self.step.rule](p, g * self.clip_factor, moments, count)

    def trust_factor(self, tensors: Tensors) -> torch.Tensor:
        chunks = zip(*(tensor.split(_CHUNK) for tensor in tensors))
        ratio = _norm(tensors[0].split(_CHUNK)) / _norm(self.apply(chunk)[0] for chunk in chunks)
        if self.corrects_moments:
            return ratio
        c1, c2 = corrections(self.count)
        return ratio.clamp(*_DEEPSPEED_RATIO_LIMITS) * float(c2**0.5 / c1)


@torch.no_grad()
def take_checked_step(
    take_step: Callable[[], object],
    optimizer: Optimizer,
    step: Step,
    count: int,
    corrects_moments: bool = True,
    read: Reader = read_moments,
) -> None:
    """Takes step number `count`, which must not be the first, and raises if it is wrong."""
    params = [param for group in optimizer.param_groups for param in group["params"]]

    def model() -> Iterator[Tensors]:
        """One parameter at a time, since decoded moments take memory."""
        for param in params:
            tensors = (param, *read(optimizer.state[param]), param.grad)
            yield tuple(tensor.view(-1) for tensor in tensors)

    clip_factor = 1.0
    if step.max_grad_norm is not None:
        norm = _norm(chunk for param in params for chunk in param.grad.view(-1).split(_CHUNK))
        clip_factor = min(1.0, step.max_grad_norm / (norm.item() + 1e-6))
    reference = _Reference(step, count, clip_factor, corrects_moments or not step.lamb)

    before = _sample(model())
    direction, *moments = reference.apply(before)
    if step.lamb:
        factors = map(reference.trust_factor, model())
        direction *= torch.cat([factor.expand(_SAMPLES_PER_TENSOR) for factor in factors])
    expected = [before[0].double() - LR * direction, *moments]
    if step.averages:
        expected.append(before[-2].double().lerp(expected[0], 1 - EMA_DECAY))

    take_step()

    for name, old, new, right in zip(_CHECKED, before, _sample(model()), expected):
        _compare(name, old, new, right, coded=step.coded and name != "parameter")


def _compare(
    name: str, old: torch.Tensor, new: torch.Tensor, right: torch.Tensor, coded: bool
) -> None:
    undecided = right.isnan() & old.isfinite()
    right = torch.where(undecided, new.double(), right)
    change = (right - old).abs()
    if coded:
        rounding = _CODE_TOLERANCES[0] * right.abs() + _CODE_TOLERANCES[1] * right.abs().max()
    else:
        rounding = torch.finfo(new.dtype).eps * (old.abs() + right.abs() + change)
    close = (new - right).abs() <= rounding + _TOLERANCE * (change + change.mean())
    if not close.all():
        at = int(close.logical_not().nonzero()[0])
        raise WrongResult(
            f"{name} of tensor {at // _SAMPLES_PER_TENSOR} went from {old[at].item():.7g} "
            f"to {new[at].item():.7g}, not to {right[at].item():.7g}"
        )


def _sample(model: Iterable[Tensors]) -> Tensors:
    rows = []
    for tensors in model:
        ranks = torch.arange(_SAMPLES_PER_TENSOR, device=tensors[0].device)
        picks = ranks * (tensors[0].numel() - 1) // (_SAMPLES_PER_TENSOR - 1)
        rows.append([tensor[picks] for tensor in tensors])
    return tuple(torch.cat(column) for column in zip(*rows))


def _norm(chunks: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.stack([chunk.double().square().sum() for chunk in chunks]).sum().sqrt()
