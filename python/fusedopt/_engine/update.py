"""One update: reads and checks the tensors, takes its memory, and only then writes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .backend import admit, current_backend
from .host_state import Window
from .native import NativeUpdate, State
from .part import Outcome, Part, Request, into, moved
from .settings import Rule, Scalar, Settings
from .skips import SkipCounter

Squares = Sequence[tuple[int, Tensor]]  # This rank's sums of squares, each with its sharding.

_device_of = attrgetter("device")
_clips = attrgetter("clips")


class Columns(NamedTuple):
    """Tensors of one group that are given outright."""

    group: int
    indices: list[int]  # These decide their noise, and their places among the trust ratios.
    tensors: Mapping[str, list[Any]]  # For "param", "grad" and each key of the state.
    sharding: int = 0  # Anything else says that other ranks hold more of each tensor.


class Ranks(Protocol):
    """The others that hold shards of the tensors."""

    def agree(self, squares: Squares, found_inf: Scalar | None) -> tuple[Tensor, Tensor]: ...
    def add_up(self, squares: Squares, param_count: int) -> None: ...


class Update:
    """Making one reads the tensors. If it has no `refusals`, call `plan` and then `run`.

    Each group has a rate, settings and, if `params` is given, a list there. The backend finds those
    parameters' gradients, and their entries in `state`. None keeps a parameter's place in a list.
    """

    def __init__(
        self,
        rule: Rule,
        rates: list[Scalar],
        settings: list[Settings],
        params: list[list[Any]] | None = None,
        state: State | None = None,
        columns: Sequence[Columns] = (),
    ) -> None:
        while True:
            native: NativeUpdate = current_backend().Update(settings)
            if params and state is not None:
                native.add_params(params, state)
            for group, indices, tensors, sharding in columns:
                native.add_columns(group, indices, tensors, sharding)
            self._native_parts = native.parts
            if not admit(map(_device_of, self._native_parts)):
                break
        self._native = native
        self._rule, self._rates = rule, rates
        self._param_count = sum(map(len, params or [each.indices for each in columns]))
        self.clips = any(map(_clips, settings))
        self.refusals = native.refusals
        self.is_empty = not self._native_parts
        self.launched = False

    def plan(
        self,
        grad_scale: Scalar = 1.0,
        *,
        previous: Outcome | None = None,
        skips: SkipCounter | None = None,
        exclusive: bool = True,
        window: Window | None = None,
    ) -> None:
        """Takes all the memory that the update needs, and writes nothing.

        `previous` has tensors to write the outcome into, where they fit, so that a CUDA graph and
        eager steps report in one place. `exclusive` lets a kernel wait until it has the whole GPU.
        State on the host passes through `window`, which has to be drained before it is used again.
        """
        # Beside a collective, which waits for other ranks, such a kernel could stall or deadlock.
        exclusive = exclusive and self._rule.layerwise and not has_other_ranks()
        request = Request(
            self._rule, self._rates, self._param_count, self.clips, grad_scale, exclusive, window
        )
        self._parts = parts = [Part(native, request) for native in self._native_parts]
        self._previous = previous
        if previous and len(parts) == 1:
            parts[0].report_into(previous)
        if skips and self.clips and parts:
            parts[0].skips = skips.address_for(parts[0].native.device)

    def mark_written(self) -> None:
        """Has autograd refuse the graphs that saved the parameters."""
        self._native.mark_written()

    def run(
        self,
        found_inf: Scalar | None = None,
        ranks: Ranks | None = None,
        *,
        then: Iterable[partial[Any]] = (),
    ) -> Outcome:
        """If this is interrupted, `launched` says whether the tensors are updated.

        `then` has calls that run no Python. No signal comes between the launches and them.
        """
        parts, layerwise = self._parts, self._rule.layerwise
        for part in parts:
            part.start()

        squares = [(p.native.sharding, p.squares) for p in parts if p.squares is not None]
        if ranks:
            total, found_inf = ranks.agree(squares, found_inf)
            squares = [(0, total)] if self.clips else []
        grad_squares = reduce(_add, [tensor for _, tensor in squares]) if squares else None
        launchers = [part.launcher(grad_squares, found_inf) for part in parts]
        launches = map(partial.__call__, [*launchers, *then])
        self.launched = True
        list(launches)  # Python handles no signal between these.

        if ranks and layerwise:
            halves = [
                (p.native.sharding, p.shard_squares) for p in parts if p.shard_squares is not None
            ]
            ranks.add_up(halves, self._param_count)
            for part in parts:
                if part.shard_squares is not None:
                    part.native.finish_shards()
        if len(parts) == 1:
            return Outcome(parts[0].grad_norm, parts[0].trust_ratios)
        return self._joint_outcome(grad_squares)

    def _joint_outcome(self, grad_squares: Tensor | None) -> Outcome:
        norm = ratios = None
        if self.clips:
            norm = torch.zeros(()) if grad_squares is None else grad_squares.sqrt().float()
        if self._rule.layerwise:
            each = [part.trust_ratios for part in self._parts if part.trust_ratios is not None]
            ratios = joint_ratios(each) if each else torch.ones(self._param_count, device="cpu")
        old_norm, old_ratios = self._previous or Outcome()
        return Outcome(into(old_norm, norm), into(old_ratios, ratios))


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def joint_ratios(each: Sequence[Tensor]) -> Tensor:
    """Each of them has 1 for the parameters of the others."""
    return reduce(lambda total, more: total * moved(more, total.device), each)


def _add(total: Tensor, more: Tensor) -> Tensor:
    return total + moved(more, total.device)
