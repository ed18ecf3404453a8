"""The work of a rule that needs more than its kernels, as Muon does between its two passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..._engine import Calls, Conveyors, Scalar, Settings, State, Verdict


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
