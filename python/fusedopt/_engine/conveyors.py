"""The conveyors that carry state between the host and each GPU, as in csrc/cuda/conveyor.h."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from .backend import current_backend

# The largest holds what the link moves during one layer of a large model's backward pass.
_SMALLEST_DOCK, _LARGEST_DOCK = 512 << 10, 384 << 20
_DOCKS_IN_A_STATE = 8


class Conveyors:
    """One on each GPU, made when it is first needed. Its dock is the GPU memory that it uses."""

    def __init__(self) -> None:
        self.state_bytes: int | None = None  # The size of a dock follows this.
        self._links: dict[int, tuple[Any, Tensor]] = {}

    def link_for(self, gpu: int) -> Any:
        share = (self.state_bytes or 0) // _DOCKS_IN_A_STATE
        size = max(_SMALLEST_DOCK, min(share, _LARGEST_DOCK))
        if gpu not in self._links or self._links[gpu][1].numel() < size // 2:
            self.drain()
            dock = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", gpu))
            # Earlier kernels may still be using that memory, and the link's streams would not wait.
            torch.cuda.current_stream(gpu).synchronize()
            self._links[gpu] = current_backend().HostLink(gpu, dock.data_ptr(), size), dock
        return self._links[gpu][0]

    def drain(self) -> None:
        """Waits until the state on the host is up to date."""
        for link, _ in self._links.values():
            link.drain()

    def __del__(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.drain()
