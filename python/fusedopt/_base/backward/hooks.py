"""Calls back when a parameter's gradient is complete, for as long as the receiver lives."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import ClassVar

from torch import Tensor
from torch.utils.hooks import RemovableHandle


class Hooks:
    _everyone: ClassVar[weakref.WeakSet[Hooks]] = weakref.WeakSet()

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        receiver = weakref.WeakMethod(method)

        def hook(param: Tensor) -> None:
            if call := receiver():
                call(param)

        self._hook = hook
        # By the id of each parameter, which is held so that no other can get that id.
        self._handles: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._everyone.add(self)

    def keep_on(self, params: Iterable[Tensor]) -> None:
        """On these alone. An older optimizer that waits to be collected gives them up."""
        wanted = {id(param): param for param in params}
        self._remove(self._handles.keys() - wanted.keys())
        new = wanted.keys() - self._handles.keys()
        for other in self._everyone if new else ():
            other._remove(new & other._handles.keys())
        for key in new:
            param = wanted[key]
            was_trained = param.requires_grad
            # A frozen parameter takes no hook, but keeps one, and may be thawed later.
            handle = param.requires_grad_().register_post_accumulate_grad_hook(self._hook)
            self._handles[key] = param.requires_grad_(was_trained), handle

    def _remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._handles.pop(key)[1].remove()

    def __del__(self) -> None:
        self._remove(list(self._handles))
