"""The transfers beside one stream: sums that are fetched ahead, and gradients that are leaving.

At every moment `param.grad` holds the whole sum: it is on the GPU until its copy has arrived. So a
pass may fail anywhere, or not accumulate at all as in `torch.autograd.grad`, and lose nothing.
"""

from __future__ import annotations

import contextlib
from collections import deque
from typing import NamedTuple

from torch import Tensor

from ...._distributed import inner, placed_like
from .garage import Garage, Parked
from .link import Link, Ticket

# Each keeps the link busy while the GPU works through about half a layer of a large model.
AHEAD_BYTES = 128 << 20
LEAVING_BYTES = 192 << 20


class _Transfer(NamedTuple):
    param: Tensor
    on_gpu: Tensor
    parked: Parked
    ticket: Ticket
    size: int
    version: int  # Of its source, when it began.


class Lane:
    def __init__(self, link: Link, garage: Garage) -> None:
        self._link, self._garage = link, garage
        self._order: dict[int, Tensor] = {}  # In which this pass has reached the parameters.
        self._expected: deque[Tensor] = deque()  # What the last one reached from here on.
        # By the id of each parameter, oldest first.
        self._ahead: dict[int, _Transfer] = {}
        self._leaving: dict[int, _Transfer] = {}
        # Sums that autograd has. Another sink may take one, so they are not held here.
        self._summing: dict[int, tuple[Tensor, int, Parked]] = {}

    def begin_pass(self) -> None:
        if self._order:
            self._expected, self._order = deque(self._order.values()), {}

    def fetch(self, param: Tensor, parked: Parked) -> None:
        """Makes the parked sum `param.grad` on the GPU, where autograd is about to add to it."""
        self._return_unsummed()
        self._skip_to(param)
        transfer = self._ahead.pop(id(param), None)
        if transfer and not _is_current(transfer, parked):
            self._link.wait(transfer.ticket)
            transfer = None
        transfer = transfer or self._fetching(param, parked)
        self._summing[id(param)] = param, id(transfer.on_gpu), parked
        self._order.setdefault(id(param), param)
        self._link.wait(transfer.ticket)
        param.grad = transfer.on_gpu
        self._fetch_ahead()

    def send(self, param: Tensor, grad: Tensor, at_once: bool) -> None:
        """With `at_once`, the stream waits, and `param.grad` is the view when this returns."""
        self._order.setdefault(id(param), param)
        parked = self._berth_of(param, grad) or self._garage.vacancy(param, grad, self._link)
        if stale := self._leaving.pop(id(param), None):
            self._link.wait(stale.ticket)
        size = _size_of(parked)
        while self._leaving and _bytes_in(self._leaving) + size > LEAVING_BYTES:
            self._arrive(next(iter(self._leaving)))
        ticket = self._link.send(inner(grad), parked.host)
        self._leaving[id(param)] = _Transfer(param, grad, parked, ticket, size, grad._version)
        if at_once:
            self._arrive(id(param))

    def finish(self, has_failed: bool) -> None:
        """After a failure the user has had the gradients on the GPU, so those stay there."""
        for transfer in self._ahead.values():
            self._link.wait(transfer.ticket)
        self._ahead.clear()
        if has_failed:
            self._summing.clear()
        self._return_unsummed()
        for key in list(self._leaving):
            self._arrive(key, is_trusted=not has_failed)
        self._link.hand_over()

    def __del__(self) -> None:
        """After a failed pass, copies may still be using memory that is about to be freed."""
        with contextlib.suppress(RuntimeError):  # As at exit.
            for transfer in *self._ahead.values(), *self._leaving.values():
                self._link.wait(transfer.ticket)

    def _berth_of(self, param: Tensor, grad: Tensor) -> Parked | None:
        """If autograd has added in place. As in torch, a sum then stays the same tensor."""
        _, fetched, parked = self._summing.pop(id(param), (None, None, None))
        if fetched == id(grad):
            return parked
        leaving = self._leaving.get(id(param))
        return leaving.parked if leaving and leaving.on_gpu is grad else None

    def _arrive(self, key: int, is_trusted: bool = True) -> None:
        param, on_gpu, parked, ticket, _, version = self._leaving.pop(key)
        self._link.wait(ticket)
        if is_trusted and param.grad is on_gpu:
            if on_gpu._version != version:  # A hook has changed it on its way.
                self._link.wait(self._link.send(inner(on_gpu), parked.host))
            param.grad = parked.view

    def _return_unsummed(self) -> None:
        """Those that autograd only looked at, as in `torch.autograd.grad`."""
        for param, fetched, _ in list(self._summing.values()):
            grad = param.grad
            if grad is not None and id(grad) == fetched and not grad.requires_grad:
                self.send(param, grad, at_once=False)
        self._summing.clear()

    def _skip_to(self, param: Tensor) -> None:
        """Drops what was expected before it, since this pass seems to leave that out."""
        if id(param) in self._ahead:
            while (key := next(iter(self._ahead))) != id(param):
                self._link.wait(self._ahead.pop(key).ticket)
        elif id(param) not in self._order and any(each is param for each in self._expected):
            while self._ahead:
                self._link.wait(self._ahead.popitem()[1].ticket)
            while self._expected.popleft() is not param:
                pass

    def _fetch_ahead(self) -> None:
        while self._expected and _bytes_in(self._ahead) < AHEAD_BYTES:
            param = self._expected.popleft()
            if id(param) not in self._order and (parked := self._garage.parked(param)):
                self._ahead[id(param)] = self._fetching(param, parked)

    def _fetching(self, param: Tensor, parked: Parked) -> _Transfer:
        fetched, ticket = self._link.fetch(parked.host)
        on_gpu = placed_like(parked.view, fetched)
        return _Transfer(param, on_gpu, parked, ticket, _size_of(parked), parked.view._version)


def _is_current(transfer: _Transfer, parked: Parked) -> bool:
    """A hook of the user's may have replaced or changed the sum since it was fetched."""
    return transfer.parked.view is parked.view and transfer.version == parked.view._version


def _size_of(parked: Parked) -> int:
    return parked.host.numel() * parked.host.element_size()


def _bytes_in(transfers: dict[int, _Transfer]) -> int:
    return sum(transfer.size for transfer in transfers.values())
