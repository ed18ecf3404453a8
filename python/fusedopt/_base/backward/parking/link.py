"""All that parking asks of CUDA: pinned memory that a tensor on the GPU can view, and copies."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...._compat import stream_address
from ...._engine import address_on, pinned_zeros

Ticket = Any  # Stands for a copy that may still be running.


class Loan:
    """Lives for as long as any tensor on the GPU views this host memory, and keeps that alive."""

    def __init__(self, host: Tensor) -> None:
        self.host = host


class Link:
    """Copies each way, on streams beside the one that is current when it is made."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._stream = torch.cuda.current_stream(gpu)
        self._inbound, self._outbound = torch.cuda.Stream(gpu), torch.cuda.Stream(gpu)

    @staticmethod
    def key_for(tensor: Tensor) -> tuple[int, int] | None:
        """The GPU and its current stream. None for a tensor that is on none."""
        gpu = tensor.get_device()
        return (gpu, stream_address(gpu)) if tensor.is_cuda else None

    def allocate_like(self, grad: Tensor) -> Tensor:
        return pinned_zeros([torch.empty_like(grad, device="meta")], self._gpu)[0]

    def view(self, loan: Loan) -> Tensor:
        host = loan.host
        address = address_on(self._gpu, host)
        # As bytes, since this interface has no name for bf16.
        vars(loan)["__cuda_array_interface__"] = {
            "shape": (host.numel() * host.element_size(),),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }
        raw = torch.as_tensor(loan, device=torch.device("cuda", self._gpu))
        if raw.data_ptr() != address:
            raise RuntimeError(f"torch cannot view pinned host memory from GPU {self._gpu}")
        return raw.view(host.dtype).as_strided(host.shape, host.stride()).data

    def fetch(self, host: Tensor) -> tuple[Tensor, Ticket]:
        """The tensor's memory is the stream's own, so await the ticket before you drop it."""
        fetched = torch.empty_like(host, device=self._stream.device)
        return fetched, self._copy(host, fetched, self._inbound)

    def send(self, grad: Tensor, host: Tensor) -> Ticket:
        """Likewise, await the ticket before you drop the gradient."""
        return self._copy(grad, host, self._outbound)

    def wait(self, ticket: Ticket) -> None:
        """Has the stream wait, and not the host."""
        self._stream.wait_event(ticket)

    def hand_over(self) -> None:
        """Has the stream that is current now wait for all that this one has waited for."""
        if (current := torch.cuda.current_stream(self._gpu)) != self._stream:
            current.wait_stream(self._stream)

    def _copy(self, source: Tensor, target: Tensor, side: torch.cuda.Stream) -> Ticket:
        side.wait_stream(self._stream)
        with torch.cuda.stream(side):
            target.copy_(source.detach(), non_blocking=True)
        return side.record_event()
