"""Makes state that is missing or does not fit on the side, and later puts it in."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from ..._distributed import inner
from ..._engine import Entry, Group, Scheme, Settings, State, refused
from .arrays import StateError
from .conform import conformed
from .host_room import check_host_room, is_pinned
from .masters import carry_low_bits, left_over, master_value

_NEW_SHAPE = "; after a change of shape, give it new state with optimizer.set_state"


class Member(NamedTuple):
    """One of an optimizer's parameters."""

    number: int  # Counted on through all the groups.
    param: Tensor
    scheme: Scheme
    group: int


def members_of(
    groups: Sequence[Group], settings: Sequence[Settings], numbers: Iterable[int] | None = None
) -> list[Member]:
    """Those with these numbers, or all."""
    starts = list(accumulate((len(group["params"]) for group in groups), initial=0))
    members = []
    for number in range(starts[-1]) if numbers is None else numbers:
        group = bisect_right(starts, number) - 1
        param = groups[group]["params"][number - starts[group]]
        members.append(Member(number, param, settings[group].scheme, group))
    return members


def outgrown(param: Tensor, entry: Entry, scheme: Scheme) -> Tensor | None:
    """One of the entry's arrays, if the parameter has had its shape changed under them."""
    arrays = map(entry.get, (*scheme.elementwise_keys, *scheme.float_keys))
    return next((a for a in arrays if isinstance(a, Tensor) and a.shape != param.shape), None)


def mended(
    members: Sequence[Member], groups: Sequence[Group], state: State, for_update: bool = False
) -> list[tuple[Member, Entry]]:
    """Changes nothing. An average waits for an update, as weights may be loaded until then."""
    on_host = (m for m in members if m.scheme.on_host and inner(m.param).is_cuda)
    check_host_room((m.param, m.scheme) for m in on_host if not is_pinned(state.get(m.param, {})))
    result = []
    for member in members:
        number, param, scheme, _ = member
        old = state.get(param, {})
        try:
            entry = conformed(param, old, scheme, starts_average=for_update)
        except StateError as error:
            is_outgrown = outgrown(param, old, scheme) is not None
            raise refused(groups, number, f"{error}{_NEW_SHAPE * is_outgrown}") from None
        if for_update and scheme.average_key and scheme.average_key not in old:
            inner(entry[scheme.average_key]).copy_(inner(master_value(param, entry, scheme)))
        while earlier := left_over(param, entry, scheme):
            del entry[earlier.key]
        result.append((member, entry))
    return result


def install(entries: Iterable[tuple[Member, Entry]], state: State) -> None:
    """Users hold on to entries, so those stay the same objects, and whole at every moment."""
    for (_, param, scheme, _), new in entries:
        entry = state.get(param)
        if entry is None:
            state[param] = new
            continue
        carry_low_bits(param, entry, new, scheme)
        entry.update(new)
        for key in entry.keys() - new.keys():
            del entry[key]
