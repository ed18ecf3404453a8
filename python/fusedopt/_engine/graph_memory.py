"""Keeps what a CUDA graph writes to alive for as long as the graph, whoever else lets go of it."""

from __future__ import annotations

import ctypes
import gc

import torch
from torch import Tensor

from .backend import current_backend

_OLDEST_GENERATION = 2

# By the address of a flag that CUDA clears, from a thread that must not run Python.
_held: dict[int, list[Tensor]] = {}


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def hold_for_graph(tensors: list[Tensor]) -> ctypes.c_uint32:
    """For the graph that the current stream is capturing. The result is true while it lives."""
    release_ended_graphs()
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)
    stream = torch.cuda.current_stream()
    flag = current_backend().watch_graph(stream.device.index, stream.cuda_stream)
    _held[flag] = tensors
    return ctypes.c_uint32.from_address(flag)


def release_ended_graphs() -> None:
    for flag in list(_held):
        if not ctypes.c_uint32.from_address(flag):
            _held.pop(flag, None)


def _after_collection(phase: str, facts: dict[str, int]) -> None:
    """gc.collect() is how users ask for their memory back."""
    if phase == "stop" and facts["generation"] == _OLDEST_GENERATION:
        release_ended_graphs()
