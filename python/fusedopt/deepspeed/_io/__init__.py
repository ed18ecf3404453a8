"""Moves tensors to and from files with threads and system calls, which need no libaio."""

from .handle import AioHandle
from .pinned import PinHandle

__all__ = ["AioHandle", "PinHandle"]
