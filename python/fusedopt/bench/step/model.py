"""A workload's parameters and gradients, filled with random values."""

from __future__ import annotations

import itertools
import math

import torch

from .workloads import Workload

_ALIGNMENT_BYTES = 512  # That of torch's CUDA allocator.
_PLACES = 64  # More than the steps of one measurement, so that no address comes back.


class Model:
    """Gradients are views of one buffer: moving them takes no copy and next to no memory."""

    def __init__(
        self, workload: Workload, dtype: torch.dtype, device: torch.device, moving: bool
    ) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def random(shape: tuple[int, ...], bound: float) -> torch.Tensor:
            values = torch.empty(shape, dtype=dtype, device=device)
            return values.uniform_(-bound, bound, generator=generator)

        self.params = [random(shape, 0.04).requires_grad_() for shape in workload.shapes]

        unit = _ALIGNMENT_BYTES // self.params[0].element_size()
        lengths = [math.ceil(param.numel() / unit) * unit for param in self.params]
        *starts, total = itertools.accumulate(lengths, initial=0)
        shifts = [place * unit for place in range(_PLACES if moving else 1)]
        buffer = random((total + shifts[-1],), 0.02)
        self._gradients = itertools.cycle(
            [
                [
                    buffer.as_strided(param.shape, param.stride(), start + shift)
                    for param, start in zip(self.params, starts)
                ]
                for shift in shifts
            ]
        )
        self.move_gradients()

    def move_gradients(self) -> None:
        for param, gradient in zip(self.params, next(self._gradients)):
            param.grad = gradient
