"""The step inside backward: the sink that updates the parameters of each bucket at once.

A round is all that lies between two calls of step(). It has at most one backward pass that updates.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._engine import Group, Outcome, Scalar, Settings, name_of
from ..state import check_host_room, members_of
from ..step import Owner, Updater
from . import clipping, obstacles
from .collector import Bucket
from .passes import Pass
from .surroundings import Surroundings

# Of gradients. An update costs the host, which can hold a backward pass up, about as long as the
# GPU takes for this much.
BUCKET_BYTES = 192 << 20
# With state on the host the link sets the pace, and its dock needs the memory.
_SHARE_BESIDE_A_DOCK = 3

_PARTLY_APPLIED = "Parameters that this backward pass reached earlier have been updated."


class Applied(NamedTuple):
    outcomes: list[Outcome]
    params: Container[int]  # By id.


class _Round:
    def __init__(self, groups: list[Group], updating: Pass, options: list[object]) -> None:
        self.updating, self.options = updating, options
        self.positions = {
            id(param): (number, position)
            for number, group in enumerate(groups)
            if group.get("step_in_backward")
            for position, param in enumerate(group["params"])
        }
        self.taken: dict[int, Tensor] = {}
        self.outcomes: list[Outcome] = []


class Applier:
    def __init__(self, owner: Owner, updater: Updater, surroundings: Surroundings) -> None:
        self._owner, self._updater, self._surroundings = owner, updater, surroundings
        self._round: _Round | None = None
        self._accumulating = 0
        self.is_wanted = False  # By any group.
        self.bucket_bytes = BUCKET_BYTES

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def drop_round(self) -> None:
        self._round = None

    def end_round(self) -> Applied:
        """For step()."""
        ended, self._round = self._round, None
        if ended is None:
            return Applied([], ())
        if ended.updating.has_ended and any(p.grad is not None for p in ended.taken.values()):
            raise RuntimeError(obstacles.GRADIENT_AGAIN)
        if self._options(*self._updater.read_options(self._owner)) != ended.options:
            self._updater.warn_once(obstacles.LATE_OPTION)
        return Applied(ended.outcomes, ended.taken)

    def admits(self, param: Tensor, current: Pass) -> bool:
        try:
            return self._admits(param, current)
        except BaseException:
            param.grad = None  # Or step() would apply what has been refused.
            raise

    def pause(self) -> None:
        pass

    def receive(self, bucket: Bucket) -> None:
        active, groups = self._round, self._owner.param_groups
        assert active
        params: list[list[Any]] = [[None] * len(group["params"]) for group in groups]
        try:
            for param, grad in bucket:
                number, position = active.positions[id(param)]
                params[number][position], param.grad = param, grad
            # A kernel that waits for the whole GPU would hold up the pass's other streams.
            active.outcomes.append(self._updater.update(self._owner, params, exclusive=False))
        except RuntimeError as error:
            if active.outcomes:
                error.args = (str(error).replace("Nothing was changed.", _PARTLY_APPLIED),)
            raise
        finally:
            for param, _ in bucket:
                param.grad = None

    def _admits(self, param: Tensor, current: Pass) -> bool:
        if self._round and self._round.updating.has_failed:
            self._round = None
        if self._round is None:
            is_wanted = self.is_wanted and not self._accumulating
            if not (is_wanted and self._surroundings.hooks_can_act("step_in_backward")):
                return False
            self._round = self._begin(current)
        active = self._round
        if id(param) not in active.positions:
            return False
        if active.updating is not current or id(param) in active.taken:
            raise RuntimeError(self._second_pass(active, param))
        active.taken[id(param)] = param
        return True

    def _begin(self, current: Pass) -> _Round:
        """Refuses all that it can before the first update."""
        groups, state, updater = self._owner.param_groups, self._owner.state, self._updater
        updater.check_own_weights("A backward pass with step_in_backward")
        obstacles.check_options(groups)
        obstacles.check_trainer()
        rates, settings = updater.read_options(self._owner)
        begun = _Round(groups, current, self._options(rates, settings))
        members = [each for each in members_of(groups, settings) if each.param.requires_grad]
        params = [member.param for member in members if id(member.param) in begun.positions]
        if reducer := self._surroundings.reducers.wrapper_of(params):
            raise RuntimeError(
                f"step_in_backward would update each rank before {reducer} has reduced the "
                "gradients. Shard the model with fully_shard, or pass step_in_backward=False. "
                "Nothing was changed."
            )
        updater.overlap.check(groups, members)
        on_host = [member for member in members if member.scheme.on_host]
        check_host_room((m.param, m.scheme) for m in on_host if m.param not in state)
        clipping.guard(begun)
        updater.conveyors.drain()
        updater.outcome = Outcome()
        self.bucket_bytes = BUCKET_BYTES // (_SHARE_BESIDE_A_DOCK if on_host else 1)
        return begun

    def _options(self, rates: Sequence[Scalar], settings: Sequence[Settings]) -> list[object]:
        """Those that the pass uses, in a form that can be compared with no wait for a GPU."""
        return [
            [(id(n), n._version) if isinstance(n, Tensor) else n for n in (rate, *each.numbers)]
            for group, rate, each in zip(self._owner.param_groups, rates, settings)
            if group.get("step_in_backward")
        ]

    def _second_pass(self, active: _Round, param: Tensor) -> str:
        groups = self._owner.param_groups
        number, position = active.positions[id(param)]
        name = name_of(groups, sum(len(group["params"]) for group in groups[:number]) + position)
        outcome = "This pass has updated nothing." if active.updating.has_ended else _PARTLY_APPLIED
        return (
            f"a second backward pass reached {name} before step(), but step_in_backward has "
            "applied the first. Run all but the last pass of a step inside "
            "`with optimizer.accumulating():`, call step() after every last one, and checkpoint "
            f"with use_reentrant=False. {outcome}"
        )
