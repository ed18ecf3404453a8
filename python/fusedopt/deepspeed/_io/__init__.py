"""Moves tensors to and from files with threads and system calls, which need no libaio."""

from .checksums import copy_crc32, crc32
from .handle import AioHandle
from .pinned import PinHandle

__all__ = ["AioHandle", "PinHandle", "copy_crc32", "crc32"]
