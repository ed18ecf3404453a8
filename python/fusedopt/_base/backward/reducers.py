"""Notices DDP and its kin, which reduce the gradients only after the hooks have seen them.

torch tells of every module that is given a submodule, so a wrapper shows as it is made. One that
is older than the optimizer, or gets past this as DeepSpeed's does, shows when it is called.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as global_hooks
from torch.utils.hooks import RemovableHandle

from ..._compat import is_compiling
from ..._distributed import is_distributed, is_fsdp1s, is_wrapper

_FSDP1 = "FullyShardedDataParallel"
_NAMES = {"DistributedDataParallel", _FSDP1, "DeepSpeedEngine"}
_seen: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


class Reducers:
    def __init__(self) -> None:
        _watch_new_modules()
        self._calls: RemovableHandle | None = None
        self._expects_one = self._is_sure = False
        self._unrelated: weakref.WeakSet[Module] = weakref.WeakSet()

    def watch_for(self, new_params: Sequence[Tensor]) -> None:
        """A hook on every call slows each module down, so there is one only while it may tell."""
        self._unrelated.clear()
        self._expects_one |= is_distributed() and any(map(_is_watched_by_others, new_params))
        if not self._calls and (self._expects_one or "deepspeed.runtime.engine" in sys.modules):
            self._calls = global_hooks.register_module_forward_pre_hook(_notice)
            weakref.finalize(self, self._calls.remove)

    def wrapper_of(self, params: Sequence[Tensor]) -> str | None:
        """The class of one that has any of these. Call it once a forward pass has run."""
        name = self._search(params)
        if name and not self._is_sure:
            gc.collect()  # It may be garbage of an earlier run.
            name = self._search(params)
        self._is_sure = name is not None
        if self._calls and not self._expects_one:
            self._calls.remove()
            self._calls = None
        return name

    def _search(self, params: Sequence[Tensor]) -> str | None:
        for wrapper in _seen.copy().values():
            if wrapper not in self._unrelated:
                if not set(map(id, params)).isdisjoint(map(id, wrapper.parameters())):
                    return _reducer_name(type(wrapper))
                self._unrelated.add(wrapper)
        return _FSDP1 if is_distributed() and any(map(is_fsdp1s, params)) else None


@functools.cache
def _watch_new_modules() -> None:
    global_hooks.register_module_module_registration_hook(_notice)


def _notice(module: Module, *_: object) -> None:
    if not is_compiling() and _reducer_name(type(module)):
        _seen[id(module)] = module


def _reducer_name(kind: type) -> str | None:
    return next((base.__name__ for base in kind.__mro__ if base.__name__ in _NAMES), None)


@torch.enable_grad()
def _is_watched_by_others(param: Tensor) -> bool:
    """Autograd drops the node that accumulates a gradient, unless a graph or a reducer holds it."""

    def notes() -> dict[object, object]:
        view: Any = param.view_as(param)
        metadata: dict[object, object] = view.grad_fn.next_functions[0][0].metadata
        return metadata

    if not param.requires_grad or is_wrapper(param):
        return False
    notes()[__name__] = True
    return notes().pop(__name__, None) is not None
