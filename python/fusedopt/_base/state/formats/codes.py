"""8-bit moments, as csrc/kernel/moments/codes.h has them, to and from float32.

Blocks follow the codes' order in memory, which a checkpoint records where it is not row-major.
Wherever codes may be split, as in a sharded one, each element carries a copy of its block's header.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...._distributed import inner, placed_like
from ...._engine import Entry, rules

FLOATS, CODES = rules.ADAM.keys, rules.ADAM.code_keys
CODE_DTYPES = (torch.int8, torch.uint8)
HEADERS = "block_scales"
LENGTH = "coded_length"
ORDER = "coded_order"
KEYS = (*CODES, HEADERS, LENGTH, ORDER)
BLOCK = 128

_FINEST, _COARSEST = 15, 20
_TOP_CODE, _INFINITE_CODE = 254, 255
_SMALLEST, _HUGE = 0x00800000, 0x7F600000
_PIECE = BLOCK << 13  # Bounds the temporaries.


class CodedEntry(dict[str, Any]):
    """A parameter's state, which tells whoever looks for a float moment what to do instead."""

    def __missing__(self, key: str) -> NoReturn:
        if key not in FLOATS or HEADERS not in self:
            raise KeyError(key)
        raise KeyError(
            f'with state_dtype="int8" the state has no {key} to read or to change in place, only '
            f'its 8-bit codes. Assign a float tensor to state[param]["{key}"] to replace it, or '
            "delete state[param] to reset everything"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def block_count(elements: int) -> int:
    return -(-elements // BLOCK)


def as_length(elements: int) -> Tensor:
    return torch.tensor(elements, dtype=torch.int64, device="cpu")


def order_of(tensor: Tensor) -> Tensor:
    return torch.tensor(_order(tensor), dtype=torch.int64, device="cpu")


def fault_of(entry: Entry) -> str | None:
    """Why an entry's codes cannot be read. Completes "its ..."."""
    for key, dtype in zip(KEYS, (*CODE_DTYPES, torch.int64)):
        if key not in entry:
            return f"state has 8-bit moments but no {key}, without which they mean nothing"
        if not isinstance(entry[key], Tensor) or entry[key].dtype != dtype:
            return f"{key} is not a tensor of {dtype}"
    m, v, headers = (inner(entry[key]) for key in KEYS[:3])
    if is_spread(entry):
        elements = entry[CODES[0]].numel()
        fits = headers.shape == m.shape and entry.get(LENGTH, elements) == elements
    elif LENGTH not in entry:
        return f"state has 8-bit moments but no {LENGTH}, without which they mean nothing"
    else:
        fits = headers.shape == (block_count(m.numel()),) and entry[LENGTH] == m.numel()
        fits = fits and sorted(_coded_order(entry)) == sorted(_order(m))
    if fits and m.shape == v.shape:
        return None
    return (
        "8-bit moments have been cut or grown since they were coded, which parts them from their "
        f"{HEADERS}; delete its state to start afresh"
    )


def is_spread(entry: Entry) -> bool:
    headers, codes = entry[HEADERS], entry[CODES[0]]
    return bool(headers.shape == codes.shape and type(headers) is type(codes))


def spread_headers(entry: Entry) -> Tensor:
    """A header for each element, on this rank."""
    codes, headers = inner(entry[CODES[0]]), inner(entry[HEADERS])
    if is_spread(entry):
        return headers
    order = _with_other_axes(_coded_order(entry), codes)
    each = headers.repeat_interleave(BLOCK)[: codes.numel()]
    return each.view([codes.shape[axis] for axis in order]).permute(
        sorted(range(codes.dim()), key=order.__getitem__)
    )


def as_blocks(entry: Entry, like: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The codes and headers unchanged, if they fall into the blocks of a tensor laid out so."""
    m, v, headers = (inner(entry[key]) for key in KEYS[:3])
    if m.shape != like.shape:
        return None
    if not is_spread(entry):
        return (m, v, headers) if _coded_order(entry) == _order(like) else None
    each = _flat(headers, like)
    firsts = each[::BLOCK].clone()
    is_same = torch.equal(firsts.repeat_interleave(BLOCK)[: each.numel()], each)
    return (m, v, firsts) if is_same else None


def moments_of(entry: Entry) -> tuple[Tensor, Tensor]:
    """In float32, on the codes' device and placed like them."""
    codes = [inner(entry[key]) for key in CODES]
    m, v = (torch.empty_like(codes[0], dtype=torch.float32) for _ in CODES)
    arrays = [_flat(each, m) for each in (*codes, spread_headers(entry).to(m.device), m, v)]
    for *coded, m_piece, v_piece in zip(*(array.split(_PIECE) for array in arrays)):
        m_piece[:], v_piece[:] = _decode(*coded)
    return placed_like(entry[CODES[0]], m), placed_like(entry[CODES[0]], v)


def encoded(m: Tensor, v: Tensor, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and headers for a tensor laid out so, on the moments' device."""
    m_codes, v_codes = (torch.empty_like(like, dtype=each, device=m.device) for each in CODE_DTYPES)
    headers = []
    arrays = [_flat(each, like) for each in (m, v, m_codes, v_codes)]
    for m_piece, v_piece, *targets in zip(*(array.split(_PIECE) for array in arrays)):
        *codes, piece_headers = _encode(_in_blocks(m_piece), _in_blocks(v_piece))
        for target, source in zip(targets, codes):
            target.copy_(source.view(-1)[: target.numel()])
        headers.append(piece_headers)
    return m_codes, v_codes, torch.cat(headers)


def _decode(m_codes: Tensor, v_codes: Tensor, headers: Tensor) -> tuple[Tensor, Tensor]:
    scale, grid = headers.int().view(torch.float32), (headers >> 32).int()
    v = ((grid & ~31) + (v_codes.int() << (grid & 31))).view(torch.float32)
    m = m_codes * scale * v.sqrt()
    return m, v.masked_fill(v_codes == 0, 0).masked_fill(v_codes == _INFINITE_CODE, math.inf)


def _encode(m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A row is a block. Unlike the kernels it rounds v to the nearest, as it does so only once."""
    bits = v.abs().view(torch.int32)
    is_huge = bits > _HUGE
    is_special = is_huge | (bits == 0)
    high = bits.masked_fill(is_special, 0).amax(1, keepdim=True).clamp(min=_SMALLEST)
    low = torch.where(is_special, high, bits).amin(1, keepdim=True).clamp(min=_SMALLEST)
    step = torch.div(high - low, _TOP_CODE - 2, rounding_mode="floor")
    shift = torch.frexp(step.float()).exponent.clamp(_FINEST, _COARSEST)
    base = (((high - 1) >> shift) + 1 - _TOP_CODE).clamp(min=0) << shift
    one = torch.ones_like(shift)
    raised = bits.clamp(max=_HUGE).maximum((base + (one << shift)).clamp(min=_SMALLEST))
    codes = (raised - base + (one << (shift - 1))) >> shift

    ratio = m / (base + (codes << shift)).view(torch.float32).sqrt()
    ratio = ratio.masked_fill(is_special | ~ratio.isfinite(), 0)
    scale = ratio.abs().amax(1, keepdim=True).clamp(min=2.0**-100) / 127
    headers = scale.view(torch.int32).long() | ((base | shift).long() << 32)
    codes = codes.masked_fill(is_special, 0).masked_fill(is_huge, _INFINITE_CODE)
    return (ratio / scale).round(), codes, headers.view(-1)


def _coded_order(entry: Entry) -> list[int]:
    order: list[int] = entry[ORDER].tolist() if ORDER in entry else _order(inner(entry[CODES[0]]))
    return order


def _in_blocks(flat: Tensor) -> Tensor:
    return torch.nn.functional.pad(flat.float(), (0, -flat.numel() % BLOCK)).view(-1, BLOCK)


def _order(tensor: Tensor) -> list[int]:
    """The axes that matter, from the outermost in memory to the innermost."""
    axes = [axis for axis in range(tensor.dim()) if tensor.shape[axis] > 1]
    return sorted(axes, key=lambda axis: -tensor.stride()[axis])


def _flat(tensor: Tensor, like: Tensor) -> Tensor:
    """The elements in the order in which `like` has them in memory. A view, if that is its own."""
    return tensor.permute(_with_other_axes(_order(like), tensor)).reshape(-1)


def _with_other_axes(order: list[int], tensor: Tensor) -> list[int]:
    return [*order, *(axis for axis in range(tensor.dim()) if axis not in order)]
