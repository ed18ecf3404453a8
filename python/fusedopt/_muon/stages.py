"""Muon's part of an update. The update itself checks, clips and counts. Then each wave takes:

    the first pass    advances the momentum, and writes the directions to scratch memory
    the iteration     makes them orthogonal, on the rank that owns each
    the second pass   is plain SGD, with those for gradients

All of it is planned as a list of calls before anything is written.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Union

import torch
from torch import Tensor

from .._base import Accepted, checked
from .._distributed import check_norms_are_whole, is_elsewhere
from .._engine import Calls, Group, Update, Verdict, refused
from .exchange import Exchange
from .iteration import Course, Iteration, course_of
from .jobs import Job, job_for
from .matrices import Cutter, Kind, is_muon
from .passes import Passes
from .products import Call
from .schedule import Wave, waves_of
from .scratch import Scratch, cut

Stage = Union[Update, Call]


class MuonStages:
    def __init__(
        self,
        groups: Sequence[Group],
        params: list[list[Any]],
        applied: Container[int],
        warn: Callable[[str], None],
    ) -> None:
        self._groups, self._params, self._applied, self._warn = groups, params, applied, warn
        self._options: dict[int, Group] = {}
        self._stages: list[Stage] = []

    def plan(self, accepted: Accepted) -> None:
        check_norms_are_whole(self._groups, clips=False, layerwise=True)
        waves = list(waves_of(self._jobs()))
        memory, passes = _memory_for(waves), Passes(accepted, self._options)
        self._stages = [
            stage
            for wave in waves
            for stage in _stages_of(wave, Scratch(memory[wave.device]), passes)
        ]

    def calls(self, verdict: Verdict) -> Calls:
        for stage in self._stages:
            yield from stage.stage_calls(verdict) if isinstance(stage, Update) else [stage]

    def abstain(self) -> None:
        waves = [wave for wave in waves_of(self._jobs()) if wave.span]
        memory = _memory_for(waves)
        for wave in waves:
            exchange = Exchange(wave, Scratch(memory[wave.device]))
            exchange.collective(torch.float32, is_back=False)()
            exchange.collective(wave.dtype, is_back=True)()

    def _jobs(self) -> Iterator[Job]:
        """A sharded matrix is among them even if it has no gradient here, as it may elsewhere."""
        first = 0
        for number, (group, params) in enumerate(zip(self._groups, self._params)):
            if is_muon(group):
                options = self._options[number] = checked(group, self._warn)
                cutter = Cutter(options)
                for index, param in enumerate(params, first):
                    if param is None or id(param) in self._applied:
                        continue
                    if not (has_grad := param.grad is not None) and not param.requires_grad:
                        continue
                    try:
                        job = job_for(index, number, param, cutter)
                    except ValueError as error:
                        raise refused(self._groups, index, error) from None
                    if (has_grad or job.span) and (job.dense is param or not is_elsewhere(param)):
                        yield job
            first += len(params)


def _memory_for(waves: Iterable[Wave]) -> dict[torch.device, Tensor]:
    sizes: dict[torch.device, int] = defaultdict(int)
    for wave in waves:
        sizes[wave.device] = max(sizes[wave.device], wave.bytes)
    for device in (each for each in sizes if each.type == "cuda"):
        with torch.cuda.device(device):
            torch.cuda.current_blas_handle()  # The first one on a stream takes memory too.
    return {each: torch.empty(size, dtype=torch.uint8, device=each) for each, size in sizes.items()}


def _stages_of(wave: Wave, scratch: Scratch, passes: Passes) -> list[Stage]:
    exchange = Exchange(wave, scratch) if wave.span else None
    jobs = exchange.own_jobs if exchange else wave.owned[0]
    directions, products, results = _iterations(jobs, wave, scratch)
    if exchange:
        products = [*exchange.gather(directions), *products, *exchange.scatter(results, wave.dtype)]
        jobs, directions, results = (
            exchange.jobs,
            exchange.shards(torch.float32),
            exchange.shards(wave.dtype),
        )
    first, second = passes.around(jobs, directions, results, scratch)
    return [*first, *products, second]


def _iterations(
    jobs: Sequence[Job], wave: Wave, scratch: Scratch
) -> tuple[list[Tensor], list[Call], list[Tensor]]:
    """Each job's direction, the products, and each job's result. Jobs of one kind are adjacent."""
    shapes = {kind: [job.shape for job in run] for kind, run in groupby(jobs, attrgetter("kind"))}
    courses: dict[Course, dict[Kind, int]] = defaultdict(dict)
    for kind, own in shapes.items():
        count = sum(map(math.prod, own)) // kind.size
        courses[course_of(kind, wave.device, wave.dtype)][kind] = count
    products: list[Call] = []
    directions: dict[Kind, Tensor] = {}
    results: dict[Kind, Tensor] = {}
    for course, counts in courses.items():
        iteration = Iteration(course, counts, wave.dtype, scratch)
        products += iteration.calls
        directions.update(zip(counts, iteration.directions))
        results.update(zip(counts, iteration.results))

    def by_job(batches: dict[Kind, Tensor]) -> list[Tensor]:
        return [each for kind, own in shapes.items() for each in cut(batches[kind], own)]

    return by_job(directions), products, by_job(results)
