"""What every write to a parameter or its state shares: the checks before it, and the commit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._compat import increment_versions
from ..._distributed import inner
from ..._engine import NO_MEMORY, Entry, lacks_memory, name_of
from ..state import (
    Member,
    StateError,
    as_reals,
    has_low_bits,
    install,
    set_master_value,
)
from ..step import STALE_GRAPH
from .keeper import Keeper


@contextlib.contextmanager
def writing(keeper: Keeper, action: str) -> Iterator[None]:
    """State that is made in inference mode, where Lightning validates, could not be set again."""
    keeper._updater.check_own_weights(action)
    keeper._updater.conveyors.drain()
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextlib.contextmanager
def refusing(action: str, keeper: Keeper, member: Member) -> Iterator[None]:
    """Adds to a StateError which parameter it is about."""
    try:
        yield
    except StateError as error:
        name = name_of(keeper.param_groups, member.number)
        raise ValueError(f"cannot {action} of {name}: {error}. Nothing was changed.") from None


def fault_of_memory(tensor: Tensor) -> str | None:
    """Why its elements can be neither read nor written. Completes "it ..."."""
    if tensor.is_meta:
        return "is a meta tensor, which has no values"
    dense = inner(tensor)
    is_plain = type(dense) in (Tensor, torch.nn.Parameter) and not dense.is_quantized
    return NO_MEMORY if is_plain and lacks_memory(dense) else None


def commit(keeper: Keeper, entries: Sequence[tuple[Member, Entry]]) -> None:
    """Puts in the entries that `mended` has made."""
    updater, state = keeper._updater, keeper.state
    replaced = [m.param for m, new in entries if _replaces(m, state.get(m.param, {}), new)]
    if updater.captures.update_any(replaced):
        updater.warn_once(STALE_GRAPH)
    if replaced:
        updater.conveyors.state_bytes = None
    install(entries, state)


def write_weights(member: Member, entry: Entry, shard: Tensor) -> None:
    """With their low bits, if it keeps any. Those are split off where the shard lies."""
    param, scheme = member.param, member.scheme
    if entry and has_low_bits(param, scheme):
        exact = shard.to(torch.complex64 if shard.is_complex() else torch.float32)
        set_master_value(param, entry, scheme, as_reals(exact.resolve_conj().resolve_neg()))
    else:
        inner(param).data.copy_(shard)
    increment_versions([param])


def _replaces(member: Member, old: Entry, new: Entry) -> bool:
    """Whether any of the tensors that the kernels write is another one."""
    scheme = member.scheme
    keys = new.keys() & {*scheme.elementwise_keys, scheme.count_key}
    return any(inner(old.get(key)) is not inner(new[key]) for key in keys)
