"""Refuses state that the host has no room for. Linux would grant it, and then kill the process."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch import Tensor

from ... import _host
from ..._distributed import inner
from ..._engine import Entry, Scheme
from .arrays import arrays_of


def host_bytes(members: Iterable[tuple[Tensor, Scheme]]) -> int:
    """Of the state that these parameters keep in pinned memory."""
    total = 0
    for param, scheme in members:
        if scheme.on_host:
            dense = inner(param)
            for array in arrays_of(dense, scheme):
                elements = math.prod(dense.shape if array.shape is None else array.shape)
                total += (
                    array.is_pinned
                    * elements
                    * dense.new_empty(0, dtype=array.dtype).element_size()
                )
    return total


def is_pinned(entry: Entry) -> bool:
    """Whether it has its room on the host already."""
    arrays = (inner(value) for value in entry.values() if isinstance(value, Tensor) and value.dim())
    # Asking a negated view would copy it, and its memory has not been checked yet.
    return any(a.is_cpu and not (a.is_neg() or a.is_conj()) and a.is_pinned() for a in arrays)


def check_host_room(members: Iterable[tuple[Tensor, Scheme]], grad_bytes: int = 0) -> None:
    state_bytes = host_bytes(members)
    needed = state_bytes + grad_bytes
    if needed and needed > (available := _host.available_bytes()):
        sizes = {'state_device="cpu"': state_bytes, 'grad_device="cpu"': grad_bytes}
        remedy = ', or shrink the state with state_dtype="int8" and master_bits=24'
        raise RuntimeError(
            f"{' with '.join(filter(sizes.get, sizes))} needs {needed / 1e9:.3g} GB of host "
            f"memory, and {available / 1e9:.3g} GB are available. Free some"
            f"{remedy if state_bytes else ''}. Nothing was changed."
        )
