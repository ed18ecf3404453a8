"""Calls back when a parameter's gradient is complete, for as long as the receiver lives."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from ..._compat import never_compiled


class Hooks:
    def __init__(self, method: Callable[[Tensor], None]) -> None:
        receiver = weakref.WeakMethod(method)

        @never_compiled
        def hook(param: Tensor) -> None:
            if call := receiver():
                call(param)

        self._hook = hook
        # By the id of each parameter, which is held so that no other can get that id.
        self._handles: dict[int, tuple[Tensor, RemovableHandle]] = {}

    def keep_on(self, params: Iterable[Tensor]) -> list[Tensor]:
        """On these alone. Returns those that had none."""
        wanted = {id(param): param for param in params if _can_learn(param)}
        self.remove(self._handles.keys() - wanted.keys())
        new = [param for key, param in wanted.items() if key not in self._handles]
        for param in new:
            was_trained = param.requires_grad
            # A frozen parameter takes no hook, but keeps one, and may be thawed later.
            handle = param.requires_grad_().register_post_accumulate_grad_hook(self._hook)
            self._handles[id(param)] = param.requires_grad_(was_trained), handle
        for param in wanted.values():
            if param.requires_grad:
                # swap_tensors leaves the hooks behind. Setting them tells autograd of them again.
                param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
        return new

    def remove(self, ids: Iterable[int]) -> None:
        for key in ids:
            if held := self._handles.pop(key, None):
                held[1].remove()

    def __del__(self) -> None:
        self.remove(list(self._handles))


def _can_learn(param: Tensor) -> bool:
    if is_lazy(param):
        return False
    return (param.is_floating_point() or param.is_complex()) and not param.is_inference()
