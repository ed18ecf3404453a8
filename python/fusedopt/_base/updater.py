"""Updates an optimizer's parameters, and keeps what this process knows between steps."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._distributed import Unwrapped, check_norms_are_whole
from .._engine import (
    Group,
    Outcome,
    Rule,
    Scalar,
    Settings,
    SkipCounter,
    State,
    Update,
    Window,
    is_capturing,
    joint_ratios,
    release_ended_graphs,
)
from .collect import collect, install, places_in
from .graphs import STALE_GRAPH, Graphs, check_capturable
from .host_room import host_bytes
from .overlap import refuse_shared_memory
from .settings import SettingsReader

# More than a GradScaler needs to come down from its first scale.
_SUSPICIOUS_SKIPS = 20


class Updater:
    """No copy, pickle or checkpoint carries any of this."""

    def __init__(self, rule: Rule, own_options: Sequence[str]) -> None:
        release_ended_graphs()
        self._rule = rule
        self._reader = SettingsReader(own_options)
        self._warned: set[str] = set()
        self.outcome = Outcome()
        self.skips = SkipCounter()
        self.graphs = Graphs()
        self.window = Window()
        self.has_new_state = True  # Not yet searched for overlap, which is too slow for every step.

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def update(
        self,
        groups: Sequence[Group],
        params: list[list[Any]],
        state: State,
        derive_settings: Callable[[Group], Settings],
        grad_scale: Scalar | None = None,
        found_inf: Scalar | None = None,
        on_launch: Callable[[], None] | None = None,
        exclusive: bool = True,
    ) -> None:
        """`params` has each group's parameters, with None for those that are to be left alone."""
        unwrapped = Unwrapped.if_needed(groups, params)
        # Ranks talk only if a norm or an overflow makes them, and then even if this one refuses.
        ranks = unwrapped.shards if unwrapped else None
        if ranks and not (self._rule.layerwise or found_inf is not None or _any_clips(groups)):
            ranks = None
        capturing = is_capturing()
        try:
            if capturing:
                check_capturable(groups)
            rates, settings = self._reader.read(groups, derive_settings, self.warn_once)

            def read(state: State) -> Update:
                if not unwrapped:
                    return Update(self._rule, rates, settings, params, state)
                columns = unwrapped.columns(settings, state)
                return Update(self._rule, rates, settings, unwrapped.plain, state, columns)

            update, mended = collect(read, groups, settings, state, capturing)
            self._check(update, groups, unwrapped)
            if mended or self.has_new_state:
                self._review_state(groups, settings, state)
            update.plan(
                1.0 if grad_scale is None else grad_scale,
                previous=self.outcome if groups and groups[0].get("capturable") else None,
                skips=self.skips,
                exclusive=exclusive,
                window=self.window,
            )
            if mended:
                if self.graphs.update_any(mended):
                    self.warn_once(STALE_GRAPH)
                install(mended, state)
            self.has_new_state &= update.is_empty
        except Exception:
            if ranks:
                ranks.abstain(self._rule.layerwise, sum(map(len, params)))
            raise

        update.mark_written()
        if unwrapped:
            unwrapped.mark_written()
        try:
            self.outcome = update.run(found_inf, ranks)
        finally:
            if on_launch and update.launched:
                on_launch()
        if capturing:
            self.graphs.hold(groups, settings, state, self.outcome)
        if update.clips and self.skips.in_a_row() >= _SUSPICIOUS_SKIPS:
            self.warn_once(
                f"{_SUSPICIOUS_SKIPS} steps in a row were skipped because the gradient norm was "
                "infinite or NaN, so the model is not learning; see optimizer.skipped_steps"
            )

    def add_ratios(self, earlier: Tensor | None) -> None:
        """Those of the same step's earlier updates, which were of other parameters."""
        if earlier is not None and self.outcome.trust_ratios is not None:
            self.outcome = Outcome(None, joint_ratios([earlier, self.outcome.trust_ratios]))

    def _check(self, update: Update, groups: Sequence[Group], unwrapped: Unwrapped | None) -> None:
        if update.clips or self._rule.layerwise:
            check_norms_are_whole(groups, update.clips, self._rule.layerwise)
        if unwrapped and update.clips:
            unwrapped.check_can_clip()

    def _review_state(
        self, groups: Sequence[Group], settings: Sequence[Settings], state: State
    ) -> None:
        """What is too slow for every step."""
        refuse_shared_memory(groups, {param for param, entry in state.items() if entry})
        if self.has_new_state or not self.window.state_bytes:
            self.window.state_bytes = host_bytes(
                (param, storage)
                for param, storage in places_in(groups, settings)
                if param.requires_grad or param.grad is not None
            )


def _any_clips(groups: Sequence[Group]) -> bool:
    return any(group.get("max_grad_norm") for group in groups)
