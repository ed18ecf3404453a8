"""Calls back when a parameter's gradient is complete, for as long as the receiver lives."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle


class Hooks:
    _everyone: ClassVar[weakref.WeakSet[Hooks]] = weakref.WeakSet()
    _births = itertools.count()

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        receiver = weakref.WeakMethod(method)

        def hook(param: Tensor) -> None:
            if call := receiver():
                call(param)

        self._hook = hook
        # By the id of each parameter, which is held so that no other can get that id.
        self._handles: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._age = next(self._births)
        self._everyone.add(self)

    @classmethod
    def release(cls, params: Sequence[Tensor]) -> None:
        """For a new optimizer's parameters: a scheduler or a cycle may keep an old one alive."""
        for each in cls._everyone:
            each._remove(each._handles.keys() & map(id, params))

    def keep_on(self, params: Iterable[Tensor]) -> None:
        """On these alone, but for those that a newer optimizer has."""
        wanted = {id(param): param for param in params if _can_learn(param)}
        for other in self._everyone:
            if other._age > self._age:
                wanted = {key: param for key, param in wanted.items() if key not in other._handles}
        self._remove(self._handles.keys() - wanted.keys())
        for key, param in wanted.items():
            if key not in self._handles:
                was_trained = param.requires_grad
                # A frozen parameter takes no hook, but keeps one, and may be thawed later.
                handle = param.requires_grad_().register_post_accumulate_grad_hook(self._hook)
                self._handles[key] = param.requires_grad_(was_trained), handle
            if param.requires_grad:
                # swap_tensors leaves the hooks behind. Setting them tells autograd of them again.
                param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks

    def _remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._handles.pop(key)[1].remove()

    def __del__(self) -> None:
        self._remove(list(self._handles))


def _can_learn(param: Tensor) -> bool:
    if is_lazy(param):
        return False
    return (param.is_floating_point() or param.is_complex()) and not param.is_inference()
