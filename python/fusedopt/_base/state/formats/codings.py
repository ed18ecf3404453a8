"""The arithmetic of each 8-bit format in csrc/kernel/moments.

An encoder takes moments with a block in each row, and gives their codes and then the headers.
Unlike the kernels it rounds to the nearest, as it does so only once. A decoder takes the codes, and
a header for each element.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...._engine import Rule, rules

Tensors = tuple[Tensor, ...]

# As in square_codes.h.
_FINEST, _COARSEST, _TOP_SQUARE, _INFINITE_SQUARE = 15, 20, 254, 255
_SMALLEST, _HUGE = 0x00800000, 0x7F600000
# As in signed_codes.h.
_EVEN, _NARROW, _WIDE, _WIDE_GAP = 16, 18, 20, 14 << 23
_TOP_SIZE, _SIGN, _ONE = 127, 128, 127 << 23
_TINY_SIZE, _HUGE_SIZE = 2.0**-100, 2.0**120


class Coding(NamedTuple):
    rule: Rule
    encode: Callable[..., Tensors]
    decode: Callable[..., Tensors]

    @property
    def keys(self) -> tuple[str, ...]:
        return self.rule.code_keys

    @property
    def floats(self) -> list[str]:
        """The keys of the moments that they stand for."""
        return [moment.key for moment in self.rule.moments[: len(self.keys)]]

    @property
    def arrays(self) -> dict[str, torch.dtype]:
        return {key: torch.uint8 if key == self.keys[-1] else torch.int8 for key in self.keys}


def _headers(scale: Tensor, grid: Tensor) -> Tensor:
    return scale.view(torch.int32).long() | (grid.long() << 32)


def _scale_in(headers: Tensor) -> Tensor:
    return headers.int().view(torch.float32)


def _on_grid(codes: Tensor, headers: Tensor) -> Tensor:
    grid = (headers >> 32).int()
    return ((grid & ~31) + (codes.int() << (grid & 31))).view(torch.float32)


def _nearest_code(pattern: Tensor, base: Tensor | int, shift: Tensor) -> Tensor:
    return (pattern - base + (torch.ones_like(shift) << (shift - 1))) >> shift


def _encode_squares(v: Tensor) -> Tensors:
    bits = v.abs().view(torch.int32)
    is_huge = bits > _HUGE
    is_special = is_huge | (bits == 0)
    high = bits.masked_fill(is_special, 0).amax(1, keepdim=True).clamp(min=_SMALLEST)
    low = torch.where(is_special, high, bits).amin(1, keepdim=True).clamp(min=_SMALLEST)
    step = torch.div(high - low, _TOP_SQUARE - 2, rounding_mode="floor")
    shift = torch.frexp(step.float()).exponent.clamp(_FINEST, _COARSEST)
    base = (((high - 1) >> shift) + 1 - _TOP_SQUARE).clamp(min=0) << shift
    lowest = (base + (torch.ones_like(shift) << shift)).clamp(min=_SMALLEST)
    codes = _nearest_code(bits.clamp(max=_HUGE).maximum(lowest), base, shift)
    codes = codes.masked_fill(is_special, 0).masked_fill(is_huge, _INFINITE_SQUARE)
    return codes, (base | shift).long() << 32


def _decode_squares(codes: Tensor, headers: Tensor) -> Tensors:
    v = _on_grid(codes, headers).masked_fill(codes == 0, 0)
    return (v.masked_fill(codes == _INFINITE_SQUARE, math.inf),)


def _encode_adam(m: Tensor, v: Tensor) -> Tensors:
    codes, headers = _encode_squares(v)
    ratio = m / _decode_squares(codes, headers)[0].sqrt()
    ratio = ratio.masked_fill(~ratio.isfinite(), 0)
    scale = ratio.abs().amax(1, keepdim=True).clamp(min=2.0**-100) / 127
    return (ratio / scale).round(), codes, _headers(scale, headers >> 32)


def _decode_adam(m_codes: Tensor, v_codes: Tensor, headers: Tensor) -> Tensors:
    m = m_codes * _scale_in(headers) * _on_grid(v_codes, headers).sqrt()
    return m, *_decode_squares(v_codes, headers)


def _encode_signed(m: Tensor, is_even: bool) -> Tensors:
    size = m.abs().masked_fill(~(m.abs() <= _HUGE_SIZE), 0)
    largest = size.amax(1, keepdim=True).clamp(min=_TINY_SIZE)
    smallest = torch.where(size == 0, largest, size).amin(1, keepdim=True)
    gap = largest.view(torch.int32) - smallest.view(torch.int32)
    shift = torch.full_like(gap, _EVEN if is_even else _NARROW)
    if not is_even:
        shift[gap >= _WIDE_GAP] = _WIDE
    scale = largest / ((_ONE + (torch.full_like(shift, _TOP_SIZE) << shift)).view(m.dtype) - 1)
    codes = _nearest_code((size / scale + 1).view(torch.int32), _ONE, shift)
    return codes + _SIGN * (m < 0), _headers(scale, _ONE | shift)


def _decode_signed(codes: Tensor, headers: Tensor) -> Tensors:
    size = (_on_grid(codes & _TOP_SIZE, headers) - 1) * _scale_in(headers)
    return (torch.where(codes >= _SIGN, -size, size),)


CODINGS = [
    Coding(rules.ADAM, _encode_adam, _decode_adam),
    Coding(rules.ADAGRAD, _encode_squares, _decode_squares),
    Coding(rules.LION, partial(_encode_signed, is_even=False), _decode_signed),
    Coding(rules.SGD, partial(_encode_signed, is_even=True), _decode_signed),
]
