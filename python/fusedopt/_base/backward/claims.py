"""Which optimizers have a parameter. Only the newest of them may take its gradient in backward.

A scheduler or a cycle often keeps a replaced optimizer alive, so waiting for its end would not do.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

from torch.optim.optimizer import Optimizer

_lock = threading.RLock()
_births = itertools.count()
# By the id of each parameter. A weak reference to one would stop torch.utils.swap_tensors.
_claims: dict[int, tuple[weakref.ref[Claim], ...]] = {}


class Claim:
    """One optimizer's, to all of its parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._birth = next(_births)
        self._ids: set[int] = set()
        self._ref = weakref.ref(self)
        weakref.finalize(self, _withdraw, self._ref, self._ids)
        self.on_loss: Callable[[set[int]], None] | None = None
        self.consumed: set[int] = set()  # Those whose gradients it uses up in backward.
        self.may_be_overruled = False  # A newer optimizer has used up some of its gradients.

    def extend(self, ids: Iterable[int]) -> None:
        with _lock:
            new = set(ids) - self._ids
            self._ids |= new
            for key in new:
                _claims[key] = (*_claims.get(key, ()), self._ref)
            for rival, shared in self._rivals(new):
                if rival._birth < self._birth and rival.on_loss:
                    rival.on_loss(shared)

    def lost_among(self, ids: Iterable[int]) -> set[int]:
        """Those that a newer optimizer has too."""
        return {key for r, shared in self._rivals(ids) if r._birth > self._birth for key in shared}

    def consume(self, ids: set[int]) -> None:
        for rival, _ in self._rivals(ids - self.consumed):
            rival.may_be_overruled = True
        self.consumed = ids

    def is_overruled(self) -> bool:
        self.may_be_overruled = False
        return any(rival.consumed & shared for rival, shared in self._rivals(self._present()))

    def _rivals(self, ids: Iterable[int]) -> Iterator[tuple[Claim, set[int]]]:
        """Each with the ids that it shares."""
        found: dict[Claim, set[int]] = {}
        for key in ids:
            for ref in _claims.get(key, ()):
                if ref is not self._ref and (rival := ref()):
                    found.setdefault(rival, set()).add(key)
        for rival, keys in found.items():
            # Its groups may have changed, and the id may be another tensor's by now.
            if shared := keys & rival._present():
                yield rival, shared

    def _present(self) -> set[int]:
        groups = getattr(self._optimizer(), "param_groups", ())
        return {id(param) for group in groups for param in group["params"]}


def _withdraw(gone: weakref.ref[Claim], ids: set[int]) -> None:
    with _lock:
        for key in ids:
            if others := tuple(ref for ref in _claims.pop(key, ()) if ref is not gone):
                _claims[key] = others
