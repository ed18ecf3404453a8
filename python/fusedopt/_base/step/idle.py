"""Moves the averages of the parameters that had no gradient, and which no kernel has visited.

Their weights stand still, but their averages go on towards them, as in torch.optim.swa_utils. So
they get a stage of their own, which is SGD with a gradient of zero.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from ..._distributed import inner
from ..._engine import Columns, Entry, Group, Settings, Update, lacks_memory, rules
from ..state import Member, members_of, mended
from .stages import Accepted, state_columns


class IdleAverages:
    """Making one takes all of its memory, and writes nothing."""

    new_state: Sequence[tuple[Member, Entry]] = ()

    def __init__(
        self, groups: Sequence[Group], accepted: Accepted, numbers: list[int], capturing: bool
    ) -> None:
        self._settings = list(map(_standing_still, accepted.settings))
        state = accepted.state
        members = members_of(groups, accepted.settings, numbers)
        entries = {each.number: state[each.param] for each in members}
        update = self._read(members, entries)
        if update.refusals and not capturing:
            misfits = [number for number, key, _ in update.refusals if key != "param"]
            self.new_state = mended(members_of(groups, accepted.settings, misfits), groups, state)
            entries.update((member.number, entry) for member, entry in self.new_state)
            update = self._read(members, entries)
        update.plan_as_stage(1.0, accepted.conveyors)
        self.calls = update.stage_calls

    def _read(self, members: Sequence[Member], entries: dict[int, Entry]) -> Update:
        self._columns = []  # The backend keeps only the addresses of the gradients.
        for group, own in groupby(members, attrgetter("group")):
            numbers, params = zip(*((each.number, inner(each.param)) for each in own))
            kinds = {(param.device, param.dtype): param for param in params}
            zeros = {kind: param.detach().new_zeros(()) for kind, param in kinds.items()}
            tensors = {
                "param": [*params],
                "grad": [zeros[param.device, param.dtype].expand(param.shape) for param in params],
                **state_columns(self._settings[group], [entries[number] for number in numbers]),
            }
            self._columns.append(Columns(group, [*numbers], tensors))
        return Update([0.0] * len(self._settings), self._settings, columns=self._columns)


def idle_among(
    groups: Sequence[Group], accepted: Accepted, applied: Container[int]
) -> Iterator[int]:
    """The numbers of the parameters that have an average and no update in this step."""
    first = 0
    for group, settings in zip(groups, accepted.settings):
        key = settings.scheme.average_key
        params = group["params"] if key else ()
        for number, param in [each for each in enumerate(params, first) if each[1].grad is None]:
            entry = {} if id(param) in applied else accepted.state.get(param, {})
            if key in entry and entry[key].shape == param.shape and not lacks_memory(inner(param)):
                yield number
        first += len(group["params"])


def _standing_still(whole: Settings) -> Settings:
    scheme = whole.scheme.of_weights._replace(count_key=None, stochastic_rounding=False)
    return rules.SGD.settings(scheme, ema_decay=whole.ema_decay)
