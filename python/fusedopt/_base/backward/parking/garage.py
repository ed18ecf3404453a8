"""The host memory of each parameter's gradient, and the views by which the GPU sees it."""

from __future__ import annotations

import weakref
from collections.abc import Container
from typing import NamedTuple

from torch import Tensor

from ...._distributed import inner, placed_like
from ...state import check_host_room
from .link import Link, Loan

# A loop's variable often keeps the last step's gradient, and pinning anew each time is slow.
_MOST_BERTHS = 2


class Parked(NamedTuple):
    view: Tensor  # It is what param.grad holds.
    host: Tensor


class _Berth:
    def __init__(self, host: Tensor) -> None:
        self.host = host
        self.loan: weakref.ref[Loan] | None = None
        self.address = 0  # Of its view.

    def is_free(self) -> bool:
        return self.loan is None or self.loan() is None

    def suits(self, shard: Tensor) -> bool:
        return (shard.shape, shard.dtype) == (self.host.shape, self.host.dtype)


class Garage:
    def __init__(self) -> None:
        self._berths: dict[int, list[_Berth]] = {}

    def has_room_for(self, param: Tensor) -> bool:
        return id(param) in self._berths

    def parked(self, param: Tensor) -> Parked | None:
        """Its gradient, if that is on the host. The user may have assigned any other."""
        if (grad := param.grad) is None or (shard := inner(grad)).is_sparse:
            return None
        for berth in self._berths.get(id(param), ()):
            is_there = not berth.is_free() and berth.address == shard.data_ptr()
            if is_there and berth.suits(shard) and shard.stride() == berth.host.stride():
                return Parked(grad, berth.host)
        return None

    def vacancy(self, param: Tensor, grad: Tensor, link: Link) -> Parked:
        """For a new sum. Memory that anyone still has a view of is left as it is."""
        shard, berths = inner(grad), self._berths.get(id(param), [])
        berth = next((each for each in berths if each.is_free() and each.suits(shard)), None)
        if berth is None:
            if berths:  # The first is checked with all the others.
                check_host_room((), shard.numel() * shard.element_size())
            berth = _Berth(link.allocate_like(shard))
            self._berths[id(param)] = [*berths, berth][-_MOST_BERTHS:]
        view = link.view(loan := Loan(berth.host))
        berth.loan, berth.address = weakref.ref(loan), view.data_ptr()
        return Parked(placed_like(grad, view), berth.host)

    def keep(self, ids: Container[int]) -> None:
        self._berths = {key: each for key, each in self._berths.items() if key in ids}
