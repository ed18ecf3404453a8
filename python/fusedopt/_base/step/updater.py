"""Takes an update through its stages, and keeps what this process knows between steps.

read      the tensors, making any missing state on the side
check     what only the whole update can show
plan      take all memory
commit    put the new state in; up to here a failure has changed nothing
run       the kernels
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

from ..._distributed import Shards, Unwrapped, check_norms_are_whole
from ..._engine import (
    Calls,
    Conveyors,
    Group,
    Outcome,
    Rule,
    Scalar,
    Settings,
    SkipCounter,
    State,
    Verdict,
    is_capturing,
    joined,
    release_ended_graphs,
)
from ..options import SettingsCache
from ..state import host_bytes, install, members_of
from .captures import STALE_GRAPH, Captures, check_capturable
from .idle import IdleAverages, idle_among
from .overlap import OverlapCheck
from .reading import Reading
from .stages import Stages

# More than a GradScaler needs to come down from its first scale.
_SUSPICIOUS_SKIPS = 20


class Owner(Protocol):
    """What an update needs of its optimizer."""

    param_groups: list[Group]

    @property
    def state(self) -> State: ...
    def _rule_of(self, group: Group) -> Rule: ...
    def _settings(self, group: Group) -> Settings: ...
    def _stages(self, params: list[list[Any]], applied: Container[int]) -> Stages | None: ...


class Updater:
    """No copy, pickle or checkpoint carries any of this."""

    def __init__(self, own_options: Sequence[str]) -> None:
        release_ended_graphs()
        self._cache = SettingsCache(own_options)
        self._warned: set[str] = set()
        self.outcome = Outcome()
        self.skips = SkipCounter()
        self.skips_by_tensor = False
        self.captures = Captures()
        self.conveyors = Conveyors()
        self.overlap = OverlapCheck()
        self.model_holds_averages = False

    def check_own_weights(self, action: str) -> None:
        if self.model_holds_averages:
            raise RuntimeError(
                f"{action} is refused inside ema_weights(), where the model holds the averages "
                "in the place of its own weights. Leave that block first. Nothing was changed."
            )

    def warn_once(self, message: str, stacklevel: int = 2) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=stacklevel)

    def read_options(self, owner: Owner) -> tuple[list[Scalar], list[Settings]]:
        return self._cache.read(owner.param_groups, owner._settings, self.warn_once)

    def update(
        self,
        owner: Owner,
        params: list[list[Any]],
        grad_scale: Scalar | None = None,
        found_inf: Scalar | None = None,
        then: Iterable[partial[Any]] = (),
        applied: Container[int] | None = None,
        exclusive: bool = True,
    ) -> Outcome:
        """`params` has each group's parameters, with None for those that are to be left alone.

        The last update of a step is given the ids of those that the earlier ones have `applied`.
        """
        groups, state = owner.param_groups, owner.state
        unwrapped = Unwrapped.if_needed(groups, params, self.skips_by_tensor)
        stages = owner._stages(params, applied or ())
        ranks = _ranks_to_ask(owner, unwrapped, found_inf, stages) if unwrapped else None
        capturing = self.skips.is_capturing = is_capturing()
        try:
            if capturing:
                check_capturable(groups)
            reading = Reading(
                groups, *self.read_options(owner), params, state, unwrapped, capturing
            )
            self._check(reading, groups, unwrapped)
            scale = 1.0 if grad_scale is None else grad_scale
            self._plan(reading, groups, scale, exclusive)
            later = self._plan_later(reading, owner, scale, stages, applied, capturing)
            if reading.new_state:
                self._commit(reading, state)
        except Exception:
            if ranks:
                ranks.abstain(_is_layerwise(owner))
            if ranks and stages:
                stages.abstain()
            raise
        outcome = reading.run(found_inf, ranks, then, later)
        if capturing:
            self.captures.hold(groups, reading.settings, state, outcome)
        return outcome

    def end_step(self, outcomes: Sequence[Outcome]) -> None:
        """Takes those of the step's updates."""
        self.outcome = outcome = outcomes[0] if len(outcomes) == 1 else joined(outcomes)
        self.skips.step += 1
        if outcome.grad_norm is not None and self.skips.in_a_row() >= _SUSPICIOUS_SKIPS:
            self.warn_once(
                f"{_SUSPICIOUS_SKIPS} steps in a row were skipped because the gradient norm was "
                "infinite or NaN, so the model is not learning; see optimizer.skipped_steps"
            )

    def _check(self, reading: Reading, groups: list[Group], unwrapped: Unwrapped | None) -> None:
        update = reading.update
        if update.clips or update.layerwise:
            check_norms_are_whole(groups, update.clips, update.layerwise)
        if unwrapped and update.clips:
            unwrapped.check_can_clip()
        if crossing := reading.may_share_memory():
            self.overlap.check(groups, members_of(groups, reading.settings, sorted(set(crossing))))

    def _plan(
        self, reading: Reading, groups: list[Group], grad_scale: Scalar, exclusive: bool
    ) -> None:
        if reading.update.may_stream and self.conveyors.state_bytes is None:
            self.conveyors.state_bytes = host_bytes(
                (param, scheme)
                for _, param, scheme, _ in members_of(groups, reading.settings)
                if param.requires_grad or param.grad is not None
            )
        reading.update.plan(
            grad_scale,
            previous=self.outcome if groups and groups[0].get("capturable") else None,
            skips=self.skips,
            skips_by_tensor=self.skips_by_tensor,
            exclusive=exclusive,
            conveyors=self.conveyors,
        )

    def _plan_later(
        self,
        reading: Reading,
        owner: Owner,
        grad_scale: Scalar,
        stages: Stages | None,
        applied: Container[int] | None,
        capturing: bool,
    ) -> list[Callable[[Verdict], Calls]]:
        """What follows the update's kernels: the rule's own stages, and then the idle averages."""
        applied = applied if reading.update.averages else None
        later: list[Callable[[Verdict], Calls]] = []
        if not stages and applied is None:
            return later
        groups = owner.param_groups
        accepted = reading.accepted(owner.state, grad_scale, self.conveyors)
        if stages:
            stages.plan(accepted)
            later.append(stages.calls)
        if applied is not None and (numbers := list(idle_among(groups, accepted, applied))):
            idle = IdleAverages(groups, accepted, numbers, capturing)
            reading.new_state = [*reading.new_state, *idle.new_state]
            later.append(idle.calls)
        return later

    def _commit(self, reading: Reading, state: State) -> None:
        if self.captures.update_any([member.param for member, _ in reading.new_state]):
            self.warn_once(STALE_GRAPH)
        install(reading.new_state, state)


def _ranks_to_ask(
    owner: Owner, unwrapped: Unwrapped, found_inf: Scalar | None, stages: Stages | None
) -> Shards | None:
    """Ranks talk only for a norm, an overflow or a rule, and then even if this one refuses."""
    clips = any(group.get("max_grad_norm") for group in owner.param_groups)
    has_to = clips or found_inf is not None or stages or _is_layerwise(owner)
    return unwrapped.shards if has_to else None


def _is_layerwise(owner: Owner) -> bool:
    return any(owner._rule_of(group).layerwise for group in owner.param_groups)
