"""The interface of a native backend. csrc/binding/update.h and part.h describe each method."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor

from .settings import Rule, Scalar

CPU = -1

Group = dict[str, Any]
Entry = dict[str, Any]  # One parameter's state.
State = dict[Tensor, Entry]
Refusal = tuple[int, str, str]  # The parameter's index, the tensor's key, and what is wrong.
Fetch = Callable[[Scalar], Scalar]  # Brings a number to where a part's kernels can read it.


class NativePart(Protocol):
    rule: Rule
    device: int
    sharding: int
    streams: bool

    def __len__(self) -> int: ...
    def plan_for_cpu(self, rates: list[Any], fetch: Fetch, threads: int, /) -> int: ...
    def plan_for_gpu(
        self, rates: list[Any], fetch: Fetch, stream: int, exclusive: bool, link: Any, /
    ) -> int: ...
    def start(self, workspace: Tensor | None, /) -> None: ...
    def sum_grad_squares(
        self, grad_scale: Scalar, total: Tensor, spoilt: Tensor | None, /
    ) -> None: ...
    def update(
        self,
        grad_scale: Scalar,
        found_inf: Scalar,
        grad_squares: Tensor | None,
        grad_norm: Tensor | None,
        spoilt: Tensor | None,
        trust_ratios: Tensor | None,
        shard_squares: Tensor | None,
        skips: int,
        step: int,
        only_counts: bool,
        /,
    ) -> None: ...
    def finish_shards(self) -> None: ...


class NativeUpdate(Protocol):
    refusals: list[Refusal]
    parts: list[NativePart]

    def add_params(self, lists: list[list[Any]], state: State, /) -> None: ...
    def add_columns(
        self, group: int, indices: list[int], columns: Mapping[str, list[Any]], sharding: int, /
    ) -> None: ...
    def add_idle(self, lists: list[list[Any]], state: State, /) -> None: ...
    def crossing(self) -> list[int]: ...
    def mark_written(self) -> None: ...
