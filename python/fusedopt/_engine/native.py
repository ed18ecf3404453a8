"""The interface of a native backend. csrc/binding/step.h and part.h describe each method."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from .hyper import Hyper, Scalar, Storage

CPU = -1

Group = dict[str, Any]
Entry = dict[str, Any]  # One parameter's state.
State = dict[Tensor, Entry]
Columns = Mapping[str, list[Any]]
Refusal = tuple[int, str, str]  # The parameter's index, the tensor's role, and what is wrong.


class Part(Protocol):
    device: int
    sharding: int

    def __len__(self) -> int: ...
    def plan(self, rule: str, hypers: Sequence[Hyper], stream: int, threads: int, /) -> int: ...
    def start(self, workspace: Tensor | None, /) -> None: ...
    def sum_grad_squares(self, grad_scale: Scalar, total: Tensor, /) -> None: ...
    def update(
        self,
        grad_scale: Scalar,
        found_inf: Scalar,
        grad_squares: Tensor | None,
        grad_norm: Tensor | None,
        trust_ratios: Tensor | None,
        shard_squares: Tensor | None,
        /,
    ) -> None: ...
    def finish_shards(self) -> None: ...


class Step(Protocol):
    refusals: list[Refusal]
    parts: list[Part]

    def add_group(
        self, group: int, storage: Storage, first_index: int, params: list[Tensor], state: State, /
    ) -> None: ...
    def add_columns(
        self, group: int, storage: Storage, indices: list[int], columns: Columns, sharding: int, /
    ) -> None: ...
    def mark_written(self) -> None: ...
