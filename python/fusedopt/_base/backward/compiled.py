"""Notices when torch.compile puts most of the parameters into one graph.

That graph is one node to autograd, so no hook sees any of its gradients until all of them exist.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._compat import after_each_compile, is_input_of_a_graph

NEGLIGIBLE_BYTES = 192 << 20  # About what either sink holds at once anyway.


class CompiledGraphs:
    def __init__(self) -> None:
        self.has_large_one = False
        self._outside: list[Tensor] = []  # The parameters that are in no graph yet.
        self._all_bytes = 0
        look = weakref.WeakMethod(self._look)

        def on_compile() -> None:
            if torch.is_grad_enabled() and (call := look()):
                call()

        weakref.finalize(self, after_each_compile(on_compile).remove)

    def watch(self, params: Sequence[Tensor]) -> None:
        self._outside = [p for p in params if p.requires_grad and not torch.nn.parameter.is_lazy(p)]
        self._all_bytes = sum(map(_bytes_of, self._outside))
        self._look()

    def _look(self) -> None:
        sizes = sorted(_bytes_of(param) for param in self._outside if is_input_of_a_graph(param))
        self._outside = [param for param in self._outside if not is_input_of_a_graph(param)]
        # The largest gradient would exist whole in any case.
        if sum(sizes[:-1]) > NEGLIGIBLE_BYTES and 2 * sum(sizes) > self._all_bytes:
            self.has_large_one = True


def _bytes_of(param: Tensor) -> int:
    return param.numel() * param.element_size()
