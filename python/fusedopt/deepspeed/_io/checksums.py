"""The CRC-32 of zip files, for DeepSpeed's checkpoint writer. zlib releases the GIL for it."""

from __future__ import annotations

import ctypes
import zlib

import torch
from torch import Tensor

from ..._compat import is_cpu
from .transfer import memory_of


def crc32(data: Tensor, crc: int = 0) -> int:
    _check(data)
    # For an empty tensor's null address, zlib would return its initial value.
    return zlib.crc32(memory_of(data, 0, data.numel()), crc) if data.numel() else crc


def copy_crc32(dst: Tensor, src: Tensor, crc: int = 0, nt: bool = False) -> int:
    """`nt` asks for stores that bypass the cache, which changes no result."""
    _check(dst)
    _check(src)
    if dst.numel() != src.numel():
        raise RuntimeError(f"copy_crc32 cannot copy {src.numel()} bytes into {dst.numel()}")
    # Many threads call this at once, and torch's copy would start more threads for each.
    ctypes.memmove(dst.data_ptr(), src.data_ptr(), src.numel())
    return crc32(dst, crc)


def _check(tensor: Tensor) -> None:
    if not (is_cpu(tensor) and tensor.dtype == torch.uint8 and tensor.is_contiguous()):
        raise RuntimeError(
            "a checksum takes contiguous uint8 tensors on the CPU, not one of "
            f"{tensor.dtype} on {tensor.device} with the strides {tensor.stride()}"
        )
