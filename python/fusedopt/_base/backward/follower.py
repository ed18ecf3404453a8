"""Keeps a collector and its sinks in step with an optimizer's groups."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor

from ..._engine import Group, Outcome, Scalar
from ..step import Owner, Updater
from . import obstacles, passes
from .applier import Applier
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
        self.accumulating = self._applier.accumulating

    def follow_groups(self) -> tuple[list[Tensor], set[int]]:
        """Of the parameters to be stepped in backward: those that had no hook, and those lost."""
        groups = self._owner.param_groups
        applied = {id(p): p for g in groups if g.get("step_in_backward") for p in g["params"]}
        parked = {id(p): p for g in groups if g.get("grad_device") for p in g["params"]}
        if applied:
            obstacles.check_trainer()
        # Earlier buckets could not be taken back, so a bad gradient skips its own tensor alone.
        self._updater.skips_by_tensor = bool(applied)
        wanted = {**parked, **applied}
        self._claim.extend(wanted)
        lost = self._claim.lost_among(wanted)
        self._claim.consume(applied.keys() - lost)
        params = [param for key, param in wanted.items() if key not in lost]
        self._parker.keep([param for param in params if id(param) in parked])
        if new := self._collector.hooks.keep_on(params, also_before=parked):
            self._surroundings.watch(new, params)
        return [param for param in new if id(param) in applied], lost & applied.keys()

    def settle(self) -> None:
        """Has the current streams wait for both sinks. Drops what a failed pass left waiting."""
        self._collector.settle()
        self._parker.settle()
        self._updater.conveyors.drain()

    def start_afresh(self) -> None:
        """For a checkpoint, which takes back any pass since the last step."""
        self.settle()
        self._applier.drop_round()

    def before_step(self, found_inf: Scalar | None) -> list[Outcome]:
        """Returns the outcomes of the updates that this step has had inside backward."""
        is_in_backward = self._updater.skips_by_tensor
        if is_in_backward and passes.is_running():
            raise RuntimeError(obstacles.STEP_IN_A_HOOK)
        self.settle()
        outcomes = self._applier.end_round()
        if is_in_backward and found_inf is not None:
            raise RuntimeError(f"{obstacles.SCALER}. A pass that has run stays applied.")
        new, lost = self.follow_groups()
        if lost:
            self._updater.warn_once(obstacles.OUTBID)
        if any(param.grad is not None for param in new):
            self._updater.warn_once(obstacles.MISSED_A_PASS)
        self._parker.can_park()  # FSDP1 calls no hook, so its warning can come only from here.
        return outcomes
