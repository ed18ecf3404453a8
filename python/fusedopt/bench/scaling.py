"""Prints how the time and the memory of a step grow with the number of tensors."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch

import fusedopt

from .device import open_device
from .timing import WARM_UP_CALLS, wall_seconds

_ELEMENTS = 256  # So few that the cost of a tensor is all that shows.


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m fusedopt.bench.scaling", description=__doc__)
    parser.add_argument("--tensors", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args(arguments)
    if min(options.tensors) < 1:
        parser.error("--tensors must be at least 1")
    device = open_device(torch.device(options.device))

    print(f"{'':<6}{'tensors':>9}{'ms':>10}{'us/tensor':>11}{'extra B/tensor':>16}")
    for count in options.tensors:
        params = [torch.randn(_ELEMENTS, device=device.torch) for _ in range(count)]
        for param in params:
            param.grad = torch.randn_like(param)
        for optimizer in (fusedopt.AdamW(params), fusedopt.LAMB(params)):
            for _ in range(WARM_UP_CALLS):
                optimizer.step()
            seconds = wall_seconds(optimizer.step, device)
            extra = f"{_extra_bytes(optimizer) / count:.0f}" if params[0].is_cuda else "-"
            times = f"{seconds * 1e3:>10.3f}{seconds * 1e6 / count:>11.3f}"
            print(f"{type(optimizer).__name__:<6}{count:>9}{times}{extra:>16}", flush=True)


def _extra_bytes(optimizer: torch.optim.Optimizer) -> int:
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


if __name__ == "__main__":
    main()
