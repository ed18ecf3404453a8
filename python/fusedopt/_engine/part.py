"""The share of an update that one device runs with one rule, and the memory that it needs."""

from __future__ import annotations

from functools import cache, partial

import torch
from torch import Tensor

from .._compat import is_cpu, stream_address
from .conveyors import Conveyors
from .native import CPU, Fetch, NativePart
from .outcome import Outcome, fits, into, moved
from .settings import Scalar


class Part:
    """The backend keeps only addresses, so this has to live until its kernels are launched."""

    _workspace: Tensor | None = None
    squares: Tensor | None = None
    grad_norm: Tensor | None = None
    spoilt: Tensor | None = None  # Nonzero for each parameter whose gradient is not finite.
    trust_ratios: Tensor | None = None
    shard_squares: Tensor | None = None
    skips = 0, 0  # Where to count a skip, and the number of the step.

    def __init__(
        self,
        native: NativePart,
        rates: list[Scalar],
        count: int,
        clips: bool,
        skips_by_tensor: bool,
        grad_scale: Scalar,
        exclusive: bool,
        conveyors: Conveyors | None,
    ) -> None:
        """`count` is of all the update's parameters. Update.plan describes the rest."""
        self.native = native
        index = native.device
        self._device = device = _device_at(index)
        self._fetch = fetch = _fetch_for(index)
        self._grad_scale = grad_scale if type(grad_scale) is float else fetch(grad_scale)

        if index == CPU:
            native.plan_for_cpu(rates, fetch, torch.get_num_threads())
        else:
            stream = stream_address(index)
            link = conveyors.link_for(index) if conveyors and native.streams else None
            size = native.plan_for_gpu(rates, fetch, stream, exclusive, link)
            self._workspace = torch.empty(size // 8, dtype=torch.float64, device=device)
        if clips:
            self.squares = torch.empty((), dtype=torch.float64, device=device)
            self.grad_norm = torch.empty((), dtype=torch.float32, device=device)
            if skips_by_tensor:
                self.spoilt = torch.zeros(count, dtype=torch.float64, device=device)
        if native.rule.layerwise:
            make = torch.empty if len(native) == count else torch.ones
            self.trust_ratios = make(count, dtype=torch.float32, device=device)
            if native.sharding:
                self.shard_squares = torch.zeros(count, 2, dtype=torch.float64, device=device)

    def report_into(self, previous: Outcome) -> None:
        if fits(previous.grad_norm, self.grad_norm):
            self.grad_norm = previous.grad_norm
        if self.trust_ratios is not None and fits(previous.trust_ratios, self.trust_ratios):
            self.trust_ratios = into(previous.trust_ratios, self.trust_ratios)

    def start(self) -> None:
        self.native.start(self._workspace)
        if self.squares is not None:
            self.native.sum_grad_squares(self._grad_scale, self.squares, self.spoilt)

    def stage_calls(
        self, grad_squares: Tensor | None, found_inf: Scalar | None, spoilt: Tensor | None
    ) -> list[partial[None]]:
        """All that a part has to run if another update has done its measuring."""
        self.spoilt = None if spoilt is None else moved(spoilt, self._device)
        return [partial(self.native.start, self._workspace), self.launcher(grad_squares, found_inf)]

    def launcher(self, grad_squares: Tensor | None, found_inf: Scalar | None) -> partial[None]:
        """The call that writes the tensors. It runs no Python, so no signal can cut it short."""
        return partial(
            self.native.update,
            self._grad_scale,
            0.0 if found_inf is None else self._fetch(found_inf),
            None if grad_squares is None else moved(grad_squares, self._device),
            self.grad_norm,
            self.spoilt,
            self.trust_ratios,
            self.shard_squares,
            *self.skips,
            self.native.rule.has_stages,
        )


@cache
def _device_at(index: int) -> torch.device:
    return torch.device("cpu") if index == CPU else torch.device("cuda", index)


@cache
def _fetch_for(index: int) -> Fetch:
    return partial(_scalar_on, _device_at(index))


def _scalar_on(device: torch.device, scalar: Scalar) -> Scalar:
    """A float, or a tensor that the kernels on `device` can read."""
    if not isinstance(scalar, Tensor):
        return float(scalar)
    if device.type == "cpu" or is_cpu(scalar):
        return float(scalar.item())
    scalar = moved(scalar, device)
    return scalar if scalar.dtype in (torch.float32, torch.float64) else scalar.double()
