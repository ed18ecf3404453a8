"""Refuses state that the host has no room for. Linux would grant it, and then kill the process."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch import Tensor

from .. import _host
from .._distributed import inner
from .._engine import Storage
from .slots import slots_of


def host_bytes(places: Iterable[tuple[Tensor, Storage]]) -> int:
    """Of the state that these parameters keep in pinned memory."""
    total = 0
    for param, storage in places:
        if storage.on_host:
            dense = inner(param)
            for slot in slots_of(dense, storage):
                elements = math.prod(dense.shape if slot.shape is None else slot.shape)
                total += (
                    slot.is_pinned * elements * dense.new_empty(0, dtype=slot.dtype).element_size()
                )
    return total


def check_host_room(places: Iterable[tuple[Tensor, Storage]]) -> None:
    needed = host_bytes(places)
    if needed and needed > (available := _host.available_bytes()):
        raise RuntimeError(
            f'state_device="cpu" needs {needed / 1e9:.3g} GB of host memory, and '
            f"{available / 1e9:.3g} GB are available. Free some, or shrink the state with "
            'state_dtype="int8" and master_bits=24. Nothing was changed.'
        )
