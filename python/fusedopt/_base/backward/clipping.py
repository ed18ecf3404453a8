"""Has torch's functions for clipping refuse parameters whose gradients are already applied.

They would find no gradient, clip nothing and report a norm of 0. They offer no hook, so they are
wrapped, from the first pass with step_in_backward on. Any other call goes through unchanged.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor

from ..._compat import clipping_functions, is_compiling
from .obstacles import NOTHING_TO_CLIP


class Applied(Protocol):
    @property
    def taken(self) -> Iterable[int]: ...


_rounds: weakref.WeakValueDictionary[int, Applied] = weakref.WeakValueDictionary()


def guard(applied: Applied) -> None:
    """For as long as it lives."""
    _wrap_torchs()
    _rounds[id(applied)] = applied


@functools.cache
def _wrap_torchs() -> None:
    for module, name in clipping_functions():
        setattr(module, name, _guarded(getattr(module, name)))


def _guarded(clip: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(clip)
    def guarded(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and _rounds:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
            without = {id(param) for param in parameters if param.grad is None}
            applied = (key for each in _rounds.copy().values() for key in each.taken)
            if limit != math.inf and not without.isdisjoint(applied):
                raise RuntimeError(NOTHING_TO_CLIP)
        return clip(parameters, *args, **kwargs)

    return guarded
