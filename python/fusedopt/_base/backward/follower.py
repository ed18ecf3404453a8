"""Keeps a collector and its sinks in step with an optimizer's groups."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from ..._engine import Group, Scalar
from ..step import Owner, Updater
from . import obstacles, passes
from .applier import Applied, Applier
from .claims import Claim
from .collector import Collector
from .parking import Parker
from .surroundings import Surroundings


def needs_follower(groups: Iterable[Group]) -> bool:
    return any(group.get("step_in_backward") or group.get("grad_device") for group in groups)


class Follower:
    def __init__(self, owner: Owner, updater: Updater, claim: Claim) -> None:
        self._owner: Owner = weakref.proxy(owner)
        self._updater, self._claim = updater, claim
        self._surroundings = Surroundings(updater.warn_once)
        self._applier = Applier(self._owner, updater, self._surroundings)
        self._parker = Parker(self._owner, updater, self._surroundings)
        self._collector = Collector([self._applier, self._parker], self._parker.fetch)
        claim.on_loss = self._collector.hooks.remove
        self._notes: list[str] = []  # Only an optimizer that goes on to step has to hear them.
        self.accumulating = self._applier.accumulating

    def follow_groups(self) -> None:
        groups = self._owner.param_groups
        applied = {id(p): p for g in groups if g.get("step_in_backward") for p in g["params"]}
        parked = {id(p): p for g in groups if g.get("grad_device") for p in g["params"]}
        if applied:
            obstacles.check_trainer()
        # Earlier buckets could not be taken back, so a bad gradient skips its own tensor alone.
        self._applier.is_wanted = self._updater.skips_by_tensor = bool(applied)
        wanted = {**parked, **applied}
        self._claim.extend(wanted)
        lost = self._claim.lost_among(wanted)
        self._claim.consume(applied.keys() - lost)
        params = [param for key, param in wanted.items() if key not in lost]
        self._parker.keep([param for param in params if id(param) in parked])
        if new := self._collector.hooks.keep_on(params, also_before=parked):
            self._surroundings.watch(new, params)
        self._notes = []
        if lost:
            self._notes.append(obstacles.OUTBID if lost & applied.keys() else obstacles.UNPARKED)
        if any(param.grad is not None for param in new if id(param) in applied):
            self._notes.append(obstacles.MISSED_A_PASS)

    def settle(self) -> None:
        """Has the current streams wait for both sinks. Drops what a failed pass left waiting."""
        self._collector.settle()
        self._parker.settle()
        self._updater.conveyors.drain()

    def start_afresh(self) -> None:
        """For a checkpoint, which takes back any pass since the last step."""
        self.settle()
        self._applier.drop_round()

    def before_step(self, found_inf: Scalar | None) -> Applied:
        """Returns the updates that this step has had inside backward."""
        if self._applier.is_wanted and passes.is_running():
            raise RuntimeError(obstacles.STEP_IN_A_HOOK)
        self.settle()
        applied = self._applier.end_round()
        if self._applier.is_wanted and found_inf is not None:
            raise RuntimeError(f"{obstacles.SCALER}. A pass that has run stays applied.")
        self.follow_groups()
        for note in self._notes:
            self._updater.warn_once(note)
        self._parker.is_held_back()  # FSDP1 calls no hook, so only here can that be told.
        return applied
