"""Has the engine read an optimizer's tensors, and answers what it refuses.

The engine accepts a parameter only if it is exactly as the kernels need it. State that is missing,
or on another device or in another format, is made here on the side. It joins the optimizer only
once the whole update is certain to run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch

from ..._distributed import Shards, Unwrapped
from ..._engine import (
    NO_MEMORY,
    Calls,
    Columns,
    Conveyors,
    Entry,
    Group,
    Outcome,
    Refusal,
    Scalar,
    Settings,
    State,
    Update,
    Verdict,
    cause_of,
    lacks_memory,
    refused,
)
from ..state import Member, members_of, mended
from .sparse import SparseUpdate, is_sparse
from .stages import Accepted


class Reading:
    """An update that nothing refuses, and the entries that the state has to take before it runs."""

    new_state: Sequence[tuple[Member, Entry]] = ()
    _sparse: Sequence[SparseUpdate] = ()

    def __init__(
        self,
        groups: Sequence[Group],
        rates: list[Scalar],
        settings: list[Settings],
        params: list[list[Any]],
        state: State,
        unwrapped: Unwrapped | None,
        capturing: bool,
    ) -> None:
        self.settings, self._rates, self._unwrapped = settings, rates, unwrapped
        self._params = unwrapped.plain if unwrapped else params
        self.update = self._read(state)
        if self.update.refusals:
            self._mend(groups, state, capturing)

    def accepted(self, state: State, grad_scale: Scalar, conveyors: Conveyors) -> Accepted:
        if self.new_state:
            state = {**state, **{member.param: entry for member, entry in self.new_state}}
        grad_of = self._unwrapped.grad_of if self._unwrapped else lambda _, param: param.grad
        return Accepted(self._rates, self.settings, state, grad_of, grad_scale, conveyors)

    def may_share_memory(self) -> list[int]:
        """The numbers of such parameters. The engine sees only copies of a sparse one's rows."""
        crossing = self.update.crossing()
        if self._sparse:
            crossing += [rows.member.number for rows in self._sparse]
            params = enumerate(chain.from_iterable(self._params))
            crossing += [number for number, p in params if p is not None and p.grad is not None]
        return crossing

    def run(
        self,
        found_inf: Scalar | None,
        ranks: Shards | None,
        then: Calls,
        stages: Sequence[Callable[[Verdict], Calls]],
    ) -> Outcome:
        self.update.mark_written()
        if self._unwrapped:
            self._unwrapped.mark_written()
        for rows in self._sparse:
            then = *then, *rows.write_back
        return self.update.run(found_inf, ranks, then, stages)

    def _read(self, state: State, more: Sequence[Columns] = ()) -> Update:
        if self._unwrapped:
            more = [*self._unwrapped.columns(self.settings, state), *more]
        return Update(self._rates, self.settings, self._params, state, more)

    def _mend(self, groups: Sequence[Group], state: State, capturing: bool) -> None:
        refusals = sorted(self.update.refusals)
        members = members_of(groups, self.settings, [number for number, _, _ in refusals])
        for member, refusal in zip(members, refusals):
            if capturing or not is_sparse(member, groups, self.settings) or refusal[1] == "param":
                _prepare(member, refusal, groups, capturing)
        self.new_state = mended(members, groups, state, for_update=True)
        self._sparse = [
            SparseUpdate(member, entry, self.settings[member.group].rule)
            for member, entry in self.new_state
            if is_sparse(member, groups, self.settings)
        ]
        entries = {member.param: entry for member, entry in self.new_state}
        self.update = self._read({**state, **entries}, list(map(self._set_aside, self._sparse)))
        for number, key, fault in self.update.refusals:
            raise refused(groups, number, cause_of(key, fault))
        self.update.add_idle(self._params, state)

    def _set_aside(self, rows: SparseUpdate) -> Columns:
        """In a group of their own, since their scheme may differ."""
        number, param, _, group = rows.member
        self._params = [*self._params]
        self._params[group] = [None if each is param else each for each in self._params[group]]
        self._rates.append(self._rates[group])
        self.settings.append(self.settings[group]._replace(scheme=rows.scheme))
        return Columns(len(self.settings) - 1, [number], rows.columns)


def _prepare(member: Member, refusal: Refusal, groups: Sequence[Group], capturing: bool) -> None:
    """Resolves a lazy gradient, and raises for anything that new state would not cure."""
    param, (number, key, fault) = member.param, refusal
    if key == "grad" and (grad := param.grad) is not None:
        # Autograd can leave a gradient whose values are not what its memory holds.
        if grad._is_zerotensor():
            param.grad = torch.zeros_like(param)
            return
        if grad.is_conj() or grad.is_neg():
            if lacks_memory(grad):
                raise refused(groups, number, cause_of(key, NO_MEMORY))
            param.grad = grad.clone()
            return
    if key in ("param", "grad"):
        raise refused(groups, number, cause_of(key, fault))
    if capturing:
        cause = f"{cause_of(key, fault)}, and a CUDA graph would make it anew on every replay"
        raise refused(groups, number, f"{cause}; take one step before the capture")
