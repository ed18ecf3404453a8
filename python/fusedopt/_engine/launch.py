"""Runs a collected step on its devices, and carries the few numbers that they have to share."""

from functools import cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .._distributed.sharding import Shards
from .hyper import Hyper, Scalar
from .native import CPU, Part, Step


class Rule(NamedTuple):
    name: str  # As in csrc/core/rules.
    layerwise: bool = False


class Request(NamedTuple):
    """What a step is to do, apart from its tensors."""

    rule: Rule
    hypers: list[Hyper]
    param_count: int
    grad_scale: Scalar = 1.0
    found_inf: Scalar | None = None

    @property
    def clips(self) -> bool:
        return True in [hyper.clips for hyper in self.hypers]


class Outcome(NamedTuple):
    grad_norm: Tensor | None = None
    trust_ratios: Tensor | None = None


class Launch:
    """Making one takes all the memory that the step needs and writes nothing; `run` does that.

    `previous` has tensors to write the outcome into, where they fit, so that a CUDA graph and eager
    steps report in the same place.
    """

    def __init__(self, step: Step, request: Request, previous: Outcome | None = None) -> None:
        self._step = step
        self._request = request
        self._clips = request.clips
        self._parts = [_PlannedPart(part, request, self._clips) for part in step.parts]
        self._previous = previous
        if previous and len(self._parts) == 1:
            self._parts[0].reuse(previous)

    def run(self, shards: Shards | None = None) -> Outcome:
        parts, found_inf = self._parts, self._request.found_inf
        for part in parts:
            part.start()

        squares = [(part.sharding, part.squares) for part in parts if part.squares is not None]
        if shards and must_agree(self._request):
            total, found_inf = shards.agree(squares, found_inf)
            squares = [(0, total)] if self._clips else []
        grad_squares = reduce(_add, [tensor for _, tensor in squares]) if squares else None
        for part in parts:
            part.update(grad_squares, found_inf)

        if shards and self._request.rule.layerwise:
            halves = [(p.sharding, p.shard_squares) for p in parts if p.shard_squares is not None]
            shards.add_up(halves, self._request.param_count)
            for part in parts:
                part.finish()
        self._step.mark_written()
        if shards:
            shards.mark_written()
        return self._outcome(grad_squares)

    def _outcome(self, grad_squares: Tensor | None) -> Outcome:
        parts, request = self._parts, self._request
        if len(parts) == 1:
            return Outcome(parts[0].grad_norm, parts[0].trust_ratios)
        norm = ratios = None
        if self._clips:
            norm = torch.zeros(()) if grad_squares is None else grad_squares.sqrt().float()
        if request.rule.layerwise:
            # Each part leaves 1 for the parameters of the others.
            each = [part.trust_ratios for part in parts if part.trust_ratios is not None]
            ratios = reduce(_multiply, each) if each else torch.ones(request.param_count)
        old_norm, old_ratios = self._previous or Outcome()
        return Outcome(_into(old_norm, norm), _into(old_ratios, ratios))


def must_agree(request: Request) -> bool:
    """Whether the ranks that hold shards have to talk during this step."""
    return request.clips or request.rule.layerwise or request.found_inf is not None


class _PlannedPart:
    def __init__(self, part: Part, request: Request, clips: bool) -> None:
        self._part = part
        self.sharding = part.sharding
        index = part.device
        self._device = device = _device_at(index)
        # The backend keeps only addresses, so these have to live as long as this object.
        self._hypers = [_hyper_on(device, hyper) for hyper in request.hypers]
        self._grad_scale = _scalar_on(device, request.grad_scale)

        stream = 0 if index == CPU else torch._C._cuda_getCurrentRawStream(index)
        size = part.plan(request.rule.name, self._hypers, stream, torch.get_num_threads())
        self._workspace = self.squares = self.grad_norm = None
        self.trust_ratios = self.shard_squares = None
        if size:
            self._workspace = torch.empty(size // 8, dtype=torch.float64, device=device)
        if clips:
            self.squares = torch.empty((), dtype=torch.float64, device=device)
            self.grad_norm = torch.empty((), dtype=torch.float32, device=device)
        if request.rule.layerwise:
            count = request.param_count
            make = torch.empty if len(part) == count else torch.ones
            self.trust_ratios = make(count, dtype=torch.float32, device=device)
            if part.sharding:
                self.shard_squares = torch.zeros(count, 2, dtype=torch.float64, device=device)

    def reuse(self, previous: Outcome) -> None:
        if _fits(previous.grad_norm, self.grad_norm):
            self.grad_norm = previous.grad_norm
        if self.trust_ratios is not None and _fits(previous.trust_ratios, self.trust_ratios):
            self.trust_ratios = _into(previous.trust_ratios, self.trust_ratios)

    def start(self) -> None:
        self._part.start(self._workspace)
        if self.squares is not None:
            self._part.sum_grad_squares(self._grad_scale, self.squares)

    def update(self, grad_squares: Tensor | None, found_inf: Scalar | None) -> None:
        self._part.update(
            self._grad_scale,
            0.0 if found_inf is None else _scalar_on(self._device, found_inf),
            None if grad_squares is None else _moved(grad_squares, self._device),
            self.grad_norm,
            self.trust_ratios,
            self.shard_squares,
        )

    def finish(self) -> None:
        if self.shard_squares is not None:
            self._part.finish_shards()


@cache
def _device_at(index: int) -> torch.device:
    return torch.device("cpu") if index == CPU else torch.device("cuda", index)


def _hyper_on(device: torch.device, hyper: Hyper) -> Hyper:
    if type(hyper.lr) is type(hyper.beta1) is type(hyper.beta2) is type(hyper.step) is float:
        return hyper
    lr, beta1, beta2, step = (_scalar_on(device, scalar) for scalar in hyper[:4])
    return hyper._replace(lr=lr, beta1=beta1, beta2=beta2, step=step)


def _scalar_on(device: torch.device, scalar: Scalar) -> Scalar:
    """A float, or a tensor that the kernels on `device` can read."""
    if type(scalar) is float or not isinstance(scalar, Tensor):  # isinstance() is slow on Tensor.
        return float(scalar)
    if device.type == "cpu" or scalar.is_cpu:
        return float(scalar.item())
    scalar = _moved(scalar, device)
    return scalar if scalar.dtype in (torch.float32, torch.float64) else scalar.double()


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    # Only a copy to the host has to wait.
    return (
        tensor if tensor.device == device else tensor.to(device, non_blocking=device.type != "cpu")
    )


def _add(total: Tensor, more: Tensor) -> Tensor:
    return total + _moved(more, total.device)


def _multiply(total: Tensor, more: Tensor) -> Tensor:
    return total * _moved(more, total.device)


def _fits(old: Tensor | None, new: Tensor | None) -> bool:
    return (
        isinstance(old, Tensor)
        and new is not None
        and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        and old.is_inference() == new.is_inference()
    )


def _into(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    return old.copy_(new) if old is not None and new is not None and _fits(old, new) else new
