"""The two passes over a wave's elements. Each is an update of its own, which does not count."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base import Accepted
from .._distributed import inner
from .._engine import Columns, Group, Scalar, Settings, Update, rules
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

    def first(
        self, directions: Iterable[tuple[Job, Tensor]], scratch: Scratch
    ) -> list[Update | partial[Any]]:
        """Fills each of those tensors."""
        rows, after = [], []
        for job, direction in directions:
            if job.param.grad is None:
                after.append(partial(direction.zero_))
                continue
            if not job.dense.is_contiguous():  # The kernels write in the order of the state.
                strides = torch.empty_like(job.dense, device="meta").stride()
                flat = scratch.take(torch.float32, direction.numel())
                after.append(partial(direction.copy_, flat.as_strided(direction.shape, strides)))
                direction = after[-1].args[0]
            grad = job.part_of(self._accepted.grad_of(job.index, job.param))
            rows.append((job, direction, grad))
        return [self._update(self._first, rows, self._accepted.grad_scale), *after]

    def second(self, results: Iterable[tuple[Job, Tensor]]) -> Update:
        rows = [(job, job.dense, result) for job, result in results if job.param.grad is not None]
        return self._update(self._second, rows, 1.0)

    def _update(
        self, settings: list[Settings], rows: list[tuple[Job, Tensor, Tensor]], grad_scale: Scalar
    ) -> Update:
        by_group = defaultdict(list)
        for row in rows:
            by_group[row[0].group].append(row)
        columns = []
        for number, own in by_group.items():
            jobs, params, grads = zip(*own)
            entries = [self._accepted.state[job.param] for job in jobs]
            tensors: dict[str, list[Any]] = {"param": list(params), "grad": list(grads)}
            parts = [(at, job) for at, job in enumerate(jobs) if job.start is not None]
            for key in settings[number].scheme.keys:
                found = [each.get(key) for each in entries]
                found = [t if t is None or type(t) is Tensor else inner(t) for t in found]
                for at, job in parts:
                    if (whole := found[at]) is not None:
                        found[at] = job.part_of_state(key, whole)
                tensors[key] = found
            columns.append(Columns(number, [job.index for job in jobs], tensors))
        update = Update(list(self._accepted.rates), settings, columns=columns)
        assert not update.refusals, "the whole update has accepted these tensors"
        update.plan_as_stage(grad_scale, self._accepted.conveyors)
        return update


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
