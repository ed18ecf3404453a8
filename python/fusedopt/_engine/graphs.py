"""Keeps what a CUDA graph writes to alive for as long as the graph, whoever else lets go of it."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import current_backend


class _Capture(NamedTuple):
    can_replay: ctypes.c_uint32  # CUDA clears it, from a thread that must not run Python.
    tensors: list[Tensor]


_captures: list[_Capture] = []


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def hold_for_graph(tensors: list[Tensor]) -> ctypes.c_uint32:
    """For the graph that the current stream is capturing. The result is true while it lives."""
    release_ended_graphs()
    stream = torch.cuda.current_stream()
    flag = current_backend().watch_graph(stream.device.index, stream.cuda_stream)
    _captures.append(_Capture(ctypes.c_uint32.from_address(flag), tensors))
    return _captures[-1].can_replay


def release_ended_graphs() -> None:
    _captures[:] = [capture for capture in _captures if capture.can_replay]
