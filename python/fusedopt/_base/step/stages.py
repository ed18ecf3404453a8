"""The work of a rule that needs more than its kernels, as Muon does between its two passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..._distributed import inner
from ..._engine import Calls, Conveyors, Entry, Scalar, Settings, State, Verdict


class Accepted(NamedTuple):
    """An update whose tensors have all been checked."""

    rates: Sequence[Scalar]
    settings: Sequence[Settings]
    state: State  # With the entries that it is about to get.
    grad_of: Callable[[int, Tensor], Tensor]  # By a parameter's index: this rank's dense gradient.
    grad_scale: Scalar
    conveyors: Conveyors


class Stages(Protocol):
    def plan(self, accepted: Accepted) -> None:
        """Takes all memory, and writes nothing."""

    def calls(self, verdict: Verdict) -> Calls:
        """They follow the first launch of the update."""

    def abstain(self) -> None:
        """Takes part in the collectives of an update that this rank has refused."""


def state_columns(settings: Settings, entries: Sequence[Entry]) -> dict[str, list[Any]]:
    """For each key that a stage reads, this rank's tensor in each entry, or None."""
    columns = {}
    for key in settings.scheme.keys:
        found = [entry.get(key) for entry in entries]
        columns[key] = [t if t is None or type(t) is Tensor else inner(t) for t in found]
    return columns
