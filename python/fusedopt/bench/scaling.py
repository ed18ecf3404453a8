"""Prints how the time and the memory of a step grow with the number of tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import fusedopt

from .harness.command import Parser, count
from .harness.device import open_device
from .harness.timing import WARM_UP_CALLS, wall_seconds

_ELEMENTS = 256  # So few that the cost of a tensor is all that shows.


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser("fusedopt.bench.scaling", __doc__)
    parser.add_argument("--tensors", type=count, nargs="+", default=[1000, 10_000, 100_000])
    options = parser.parse_args(arguments)
    device = open_device(options.device)

    print(f"{'':<6}{'tensors':>9}{'ms':>10}{'us/tensor':>11}{'extra B/tensor':>16}")
    for tensors in options.tensors:
        params = [torch.randn(_ELEMENTS, device=device.torch) for _ in range(tensors)]
        for param in params:
            param.grad = torch.randn_like(param)
        for optimizer in (fusedopt.AdamW(params), fusedopt.LAMB(params)):
            for _ in range(WARM_UP_CALLS):
                optimizer.step()
            seconds = wall_seconds(optimizer.step, device)
            extra = f"{_extra_bytes(optimizer) / tensors:.0f}" if params[0].is_cuda else "-"
            times = f"{seconds * 1e3:>10.3f}{seconds * 1e6 / tensors:>11.3f}"
            print(f"{type(optimizer).__name__:<6}{tensors:>9}{times}{extra:>16}", flush=True)


def _extra_bytes(optimizer: torch.optim.Optimizer) -> int:
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


if __name__ == "__main__":
    main()
