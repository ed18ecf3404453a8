"""What the rest of the program does to the gradients, as far as a sink has to know."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from ..._compat import is_in_compiled_autograd
from . import obstacles
from .compiled import CompiledGraphs
from .reducers import Reducers


class Surroundings:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.reducers = Reducers()
        self._compiled = CompiledGraphs()

    def watch(self, new: Sequence[Tensor], everyone: Sequence[Tensor]) -> None:
        self.reducers.watch_for(new)
        self._compiled.watch(everyone)

    def hooks_can_act(self, option: str) -> bool:
        """For a pass that begins. It warns if compiling has cost that option its saving."""
        if is_in_compiled_autograd():
            self._warn(obstacles.COMPILED_AUTOGRAD.format(option))
            return False
        if self._compiled.has_large_one:
            self._warn(obstacles.COMPILED_WHOLE.format(option))
        return True
