"""The two passes over a wave's elements. Each is an update of its own, which does not count."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base import Accepted, state_columns
from .._distributed import inner
from .._engine import Columns, Entry, Group, Scalar, Settings, Update, rules
from .jobs import Job
from .scratch import Scratch

_DIRECTING = rules.MUON._replace(has_stages=False)


class Passes:
    def __init__(self, accepted: Accepted, options: Mapping[int, Group]) -> None:
        """`options` has those of each Muon group, by its number."""
        self._accepted = accepted
        self._first, self._second = list(accepted.settings), list(accepted.settings)
        for number, each in options.items():
            self._first[number], self._second[number] = _in_two(accepted.settings[number], each)

    def around(
        self,
        jobs: Sequence[Job],
        directions: Sequence[Tensor],
        results: Sequence[Tensor],
        scratch: Scratch,
    ) -> tuple[list[Update | partial[Any]], Update]:
        """The first pass fills each job's direction, and the second takes its result."""
        shares: dict[int, _Share] = defaultdict(_Share)
        after = []
        state, grad_of = self._accepted.state, self._accepted.grad_of
        for job, direction, result in zip(jobs, directions, results):
            param, dense = job.param, job.dense
            if param.grad is None:
                after.append(partial(direction.zero_))
                continue
            if not dense.is_contiguous():  # The kernels write in the order of the state.
                strides = torch.empty_like(dense, device="meta").stride()
                flat = scratch.take(torch.float32, direction.numel())
                after.append(partial(direction.copy_, flat.as_strided(direction.shape, strides)))
                direction = after[-1].args[0]
            grad, entry = grad_of(job.index, param), state[param]
            if job.start is not None:
                grad = job.part_of(grad)
                entry = _part_of_entry(job, entry, self._accepted.settings[job.group])
            share = shares[job.group]
            share.indices.append(job.index)
            share.entries.append(entry)
            share.of_first += direction, grad
            share.of_second += dense, result
        first = [each.columns(n, self._first[n], each.of_first) for n, each in shares.items()]
        second = [each.columns(n, self._second[n], each.of_second) for n, each in shares.items()]
        return (
            [self._update(self._first, first, self._accepted.grad_scale), *after],
            self._update(self._second, second, 1.0),
        )

    def _update(
        self, settings: list[Settings], columns: list[Columns], grad_scale: Scalar
    ) -> Update:
        update = Update(list(self._accepted.rates), settings, columns=columns)
        assert not update.refusals, "the whole update has accepted these tensors"
        update.plan_as_stage(grad_scale, self._accepted.conveyors)
        return update


class _Share:
    """A group's jobs in a wave. A tuple for each job would keep Python's collector busy."""

    def __init__(self) -> None:
        self.indices: list[int] = []
        self.entries: list[Entry] = []
        # What each pass writes and what it takes for a gradient, in turn.
        self.of_first: list[Tensor] = []
        self.of_second: list[Tensor] = []

    def columns(self, group: int, settings: Settings, own: list[Tensor]) -> Columns:
        tensors = {"param": own[::2], "grad": own[1::2], **state_columns(settings, self.entries)}
        return Columns(group, self.indices, tensors)


def _part_of_entry(job: Job, entry: Entry, whole: Settings) -> Entry:
    keys = (key for key in whole.scheme.keys if entry.get(key) is not None)
    return {key: job.part_of_state(key, inner(entry[key])) for key in keys}


def _in_two(whole: Settings, options: Group) -> tuple[Settings, Settings]:
    scheme = whole.scheme
    of_momentum = scheme._replace(weight_keys=(), average_key=None, widens=False)
    return (
        whole._replace(rule=_DIRECTING, numbers=(0.0, *whole.numbers[1:]), scheme=of_momentum),
        rules.SGD.settings(
            scheme.of_weights,
            count=0.0,
            ema_decay=whole.ema_decay,
            weight_decay=options["weight_decay"],
        ),
    )
