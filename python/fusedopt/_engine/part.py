"""One device's share of an update, with the memory that it needs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .host_state import Window
from .native import CPU, NativePart
from .settings import Rule, Scalar


class Outcome(NamedTuple):
    grad_norm: Tensor | None = None
    trust_ratios: Tensor | None = None


class Request(NamedTuple):
    """What an update is to do, apart from its tensors and settings."""

    rule: Rule
    rates: list[Scalar]
    param_count: int
    clips: bool
    grad_scale: Scalar
    exclusive: bool
    window: Window | None


class Part:
    """The backend keeps only addresses, so this has to live until its kernels are launched."""

    def __init__(self, native: NativePart, request: Request) -> None:
        rule, rates, count, clips, grad_scale, exclusive, window = request
        self.native = native
        index = native.device
        self._device = device = _device_at(index)
        self._place = place = _placer_for(index)
        self._grad_scale = grad_scale if type(grad_scale) is float else place(grad_scale)
        self._workspace = self.squares = self.grad_norm = None
        self.trust_ratios = self.shard_squares = None
        self.skips = 0

        if index == CPU:
            native.plan_for_cpu(rule.name, rates, place, torch.get_num_threads())
        else:
            stream = torch._C._cuda_getCurrentRawStream(index)
            link = window.link_for(index) if window and native.streams else None
            size = native.plan_for_gpu(rule.name, rates, place, stream, exclusive, link)
            self._workspace = torch.empty(size // 8, dtype=torch.float64, device=device)
        if clips:
            self.squares = torch.empty((), dtype=torch.float64, device=device)
            self.grad_norm = torch.empty((), dtype=torch.float32, device=device)
        if rule.layerwise:
            make = torch.empty if len(native) == count else torch.ones
            self.trust_ratios = make(count, dtype=torch.float32, device=device)
            if native.sharding:
                self.shard_squares = torch.zeros(count, 2, dtype=torch.float64, device=device)

    def report_into(self, previous: Outcome) -> None:
        if _fits(previous.grad_norm, self.grad_norm):
            self.grad_norm = previous.grad_norm
        if self.trust_ratios is not None and _fits(previous.trust_ratios, self.trust_ratios):
            self.trust_ratios = into(previous.trust_ratios, self.trust_ratios)

    def start(self) -> None:
        self.native.start(self._workspace)
        if self.squares is not None:
            self.native.sum_grad_squares(self._grad_scale, self.squares)

    def launcher(self, grad_squares: Tensor | None, found_inf: Scalar | None) -> partial[None]:
        """The call that writes the tensors. It runs no Python, so no signal can cut it short."""
        return partial(
            self.native.update,
            self._grad_scale,
            0.0 if found_inf is None else self._place(found_inf),
            None if grad_squares is None else moved(grad_squares, self._device),
            self.grad_norm,
            self.trust_ratios,
            self.shard_squares,
            self.skips,
        )


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    # Only a copy to the host has to wait.
    return (
        tensor if tensor.device == device else tensor.to(device, non_blocking=device.type != "cpu")
    )


def into(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    return old.copy_(new) if old is not None and new is not None and _fits(old, new) else new


@cache
def _device_at(index: int) -> torch.device:
    return torch.device("cpu") if index == CPU else torch.device("cuda", index)


@cache
def _placer_for(index: int) -> Callable[[Scalar], Scalar]:
    return partial(_scalar_on, _device_at(index))


def _scalar_on(device: torch.device, scalar: Scalar) -> Scalar:
    """A float, or a tensor that the kernels on `device` can read."""
    if not isinstance(scalar, Tensor):
        return float(scalar)
    if device.type == "cpu" or scalar.is_cpu:
        return float(scalar.item())
    scalar = moved(scalar, device)
    return scalar if scalar.dtype in (torch.float32, torch.float64) else scalar.double()


def _fits(old: Tensor | None, new: Tensor | None) -> bool:
    return (
        isinstance(old, Tensor)
        and new is not None
        and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        and old.is_inference() == new.is_inference()
    )
