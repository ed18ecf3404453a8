"""Calls back around the accumulation of a gradient, for as long as the receiver lives."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..._compat import never_compiled


class _Hooked(NamedTuple):
    param: Tensor  # Held, so that no other can get its id.
    handles: list[RemovableHandle]  # Of the hook after accumulation, and of any before it.


class Hooks:
    def __init__(self, before: Callable[[Tensor], None], after: Callable[[Tensor], None]) -> None:
        weak_before, weak_after = weakref.WeakMethod(before), weakref.WeakMethod(after)
        weak_self = weakref.ref(self)

        @never_compiled
        def call_before(key: int, _: Tensor) -> None:
            if (call := weak_before()) and (hooks := weak_self()):
                call(hooks._hooked[key].param)

        @never_compiled
        def call_after(param: Tensor) -> None:
            if call := weak_after():
                call(param)

        self._before, self._after = call_before, call_after
        self._hooked: dict[int, _Hooked] = {}

    def keep_on(self, params: Iterable[Tensor], also_before: Container[int]) -> list[Tensor]:
        """On these alone. Returns those that had none."""
        wanted = {id(param): param for param in params if _can_learn(param)}
        self.remove(self._hooked.keys() - wanted.keys())
        new = [param for key, param in wanted.items() if key not in self._hooked]
        for param in new:
            was_trained = param.requires_grad
            # A frozen parameter takes no hook, but keeps one, and may be thawed later.
            handles = [param.requires_grad_().register_post_accumulate_grad_hook(self._after)]
            if id(param) in also_before:
                before = unserializable_hook(partial(self._before, id(param)))
                handles.append(param.register_hook(before))
            self._hooked[id(param)] = _Hooked(param.requires_grad_(was_trained), handles)
        for key, param in wanted.items():
            if param.requires_grad:
                # swap_tensors leaves the hooks behind. Setting them tells autograd of them again.
                param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
                if key in also_before:
                    param._backward_hooks = param._backward_hooks
        return new

    def remove(self, ids: Iterable[int]) -> None:
        for key in ids:
            if hooked := self._hooked.pop(key, None):
                for handle in hooked.handles:
                    handle.remove()

    def __del__(self) -> None:
        self.remove(list(self._hooked))


def _can_learn(param: Tensor) -> bool:
    if is_lazy(param):
        return False
    return (param.is_floating_point() or param.is_complex()) and not param.is_inference()
