"""One update: reads and checks the tensors, takes its memory, and only then writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from operator import attrgetter, or_
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .backend import admit, current_backend
from .conveyors import Conveyors
from .native import NativeUpdate, State
from .outcome import Outcome, into, joint_ratios, moved
from .part import Part
from .settings import AVERAGE, CONVEYOR, GLOBAL_NORM, LAYER_NORMS, Scalar, Settings
from .skips import SkipCounter

Squares = Sequence[tuple[int, Tensor]]  # This rank's sums of squares, each with its sharding.

_device_of = attrgetter("device")
_needs_of = attrgetter("needs")


class Columns(NamedTuple):
    """Tensors of one group that are given outright."""

    group: int
    indices: list[int]  # These decide their noise, and their order among the trust ratios.
    tensors: Mapping[str, list[Any]]  # For "param", "grad" and each key of the state.
    sharding: int = 0  # Anything else says that other ranks hold more of each tensor.


class Verdict(NamedTuple):
    """What an update has found of its gradients, by which its later stages clip and skip alike."""

    grad_squares: Tensor | None
    found_inf: Scalar | None
    spoilt: Tensor | None


Calls = Iterable[partial[Any]]


class Ranks(Protocol):
    """The others that hold shards of the tensors."""

    def agree(
        self, squares: Squares, found_inf: Scalar | None, spoilt: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]: ...
    def add_up(self, squares: Squares) -> None: ...


class Update:
    """Making one reads the tensors. If it has no `refusals`, call `plan` and then `run`.

    Each group has a rate, settings and, if `params` is given, a list there. The backend finds those
    parameters' gradients, and their entries in `state`. None stands for one that is left alone.
    Groups may have different rules, and all share one norm and one skip.
    """

    def __init__(
        self,
        rates: list[Scalar],
        settings: list[Settings],
        params: list[list[Any]] | None = None,
        state: State | None = None,
        columns: Sequence[Columns] = (),
    ) -> None:
        native = _read(settings, params, state, columns)
        parts = native.parts
        if admit(map(_device_of, parts)):  # A GPU that is new here needs another backend.
            native = _read(settings, params, state, columns)
            parts = native.parts
        self._native, self._native_parts, self._rates = native, parts, rates
        self._param_count = sum(map(len, params or [each.indices for each in columns]))
        needs = reduce(or_, set(map(_needs_of, settings)), 0)
        self.clips, self.layerwise = needs & GLOBAL_NORM != 0, needs & LAYER_NORMS != 0
        self.may_stream, self.averages = needs & CONVEYOR != 0, needs & AVERAGE != 0
        self.refusals = native.refusals

    def add_idle(self, params: list[list[Any]], state: State) -> None:
        """Has `crossing` also look at the parameters that have state but no gradient."""
        self._native.add_idle(params, state)

    def crossing(self) -> list[int]:
        """The indices of the parameters that may share memory."""
        return self._native.crossing()

    def mark_written(self) -> None:
        """Has autograd refuse the graphs that saved the parameters."""
        self._native.mark_written()

    def plan(
        self,
        grad_scale: Scalar = 1.0,
        *,
        previous: Outcome | None = None,
        skips: SkipCounter | None = None,
        skips_by_tensor: bool = False,
        exclusive: bool = True,
        conveyors: Conveyors | None = None,
    ) -> None:
        """Takes all the memory that the update needs, and writes nothing.

        `previous` has tensors to write the outcome into, where they fit, so that a CUDA graph and
        eager steps report in one tensor. With `skips_by_tensor`, a gradient that is not finite
        skips its own parameter alone. `exclusive` lets a kernel wait until it has the whole GPU.
        State on the host travels by `conveyors`, which have to be drained before the next update.
        """
        # Beside a collective, which waits for other ranks, such a kernel could stall or deadlock.
        exclusive = exclusive and self.layerwise and not has_other_ranks()
        count, clips = self._param_count, self.clips
        request = self._rates, count, clips, skips_by_tensor, grad_scale, exclusive, conveyors
        self._parts = parts = [Part(native, *request) for native in self._native_parts]
        self._previous = previous
        if previous and len(parts) == 1:
            parts[0].report_into(previous)
        if skips and clips and parts:
            parts[0].skips = skips.record_for(parts[0].native.device)

    def run(
        self,
        found_inf: Scalar | None = None,
        ranks: Ranks | None = None,
        then: Calls = (),
        stages: Sequence[Callable[[Verdict], Calls]] = (),
    ) -> Outcome:
        """`then` and `stages` give builtins that no interrupt may part from the first pass."""
        grad_squares, found_inf = self._measure(found_inf, ranks)
        calls = [part.launcher(grad_squares, found_inf) for part in self._parts]
        if stages:
            marks = [part.spoilt for part in self._parts if part.spoilt is not None]
            verdict = Verdict(grad_squares, found_inf, reduce(_add, marks) if marks else None)
            calls += [call for stage in stages for call in stage(verdict)]
        calls += then
        list(map(partial.__call__, calls))  # Python handles no signal between these.
        if ranks and self.layerwise:
            self._second_pass(ranks)
        return self._outcome(grad_squares)

    def plan_as_stage(self, grad_scale: Scalar, conveyors: Conveyors) -> None:
        """In the place of `plan`, for a stage of another update, which does the measuring."""
        request = self._rates, self._param_count, False, False, grad_scale, False, conveyors
        self._parts = [Part(native, *request) for native in self._native_parts]

    def stage_calls(self, verdict: Verdict) -> Calls:
        """In the place of `run`."""
        for part in self._parts:
            yield from part.stage_calls(*verdict)

    def _measure(
        self, found_inf: Scalar | None, ranks: Ranks | None
    ) -> tuple[Tensor | None, Scalar | None]:
        """Returns the squared norm of all gradients if it is wanted, and whether to skip."""
        squares = []
        for part in self._parts:
            part.start()
            if part.squares is not None:
                squares.append((part.native.sharding, part.squares))
        if ranks:
            spoilt = [part.spoilt for part in self._parts if part.spoilt is not None]
            total, found_inf = ranks.agree(squares, found_inf, spoilt)
            return total if self.clips else None, found_inf
        return reduce(_add, [tensor for _, tensor in squares]) if squares else None, found_inf

    def _second_pass(self, ranks: Ranks) -> None:
        """For the parts that have stopped halfway, to learn of their tensors' other shards."""
        waiting = [(p, p.shard_squares) for p in self._parts if p.shard_squares is not None]
        ranks.add_up([(part.native.sharding, squares) for part, squares in waiting])
        for part, _ in waiting:
            part.native.finish_shards()

    def _outcome(self, grad_squares: Tensor | None) -> Outcome:
        parts = self._parts
        if len(parts) == 1 and parts[0].native.rule.layerwise == self.layerwise:
            return Outcome(parts[0].grad_norm, parts[0].trust_ratios)
        norm = ratios = None
        if self.clips:
            norm = (torch.zeros(()) if grad_squares is None else grad_squares.sqrt()).float()
        if self.layerwise:
            each = [part.trust_ratios for part in parts if part.trust_ratios is not None]
            ratios = joint_ratios(each or [torch.ones(self._param_count, device="cpu").float()])
        old_norm, old_ratios = self._previous or Outcome()
        return Outcome(into(old_norm, norm), into(old_ratios, ratios))


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _read(
    settings: list[Settings],
    params: list[list[Any]] | None,
    state: State | None,
    columns: Sequence[Columns],
) -> NativeUpdate:
    native: NativeUpdate = current_backend().Update(settings)
    if params and state is not None:
        native.add_params(params, state)
    for each in columns:
        native.add_columns(*each)
    return native


def _add(total: Tensor, more: Tensor) -> Tensor:
    return total + moved(more, total.device)
