"""The entries of 8-bit moments, to and from float32. codings.py has the arithmetic.

Blocks follow the codes' order in memory, which a checkpoint records where it is not row-major.
Wherever codes may be split, as in a sharded one, each element carries a copy of its block's header.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...._distributed import inner, placed_like
from ...._engine import Entry
from .codings import CODINGS, Coding

CODES = tuple(key for coding in CODINGS for key in coding.keys)
HEADERS = "block_scales"
LENGTH = "coded_length"
ORDER = "coded_order"
KEYS = (*CODES, HEADERS, LENGTH, ORDER)
BLOCK = 128

_PIECE = BLOCK << 13  # Bounds the temporaries.


class CodedEntry(dict[str, Any]):
    """A parameter's state, which tells whoever looks for a float moment what to do instead."""

    def __missing__(self, key: str) -> NoReturn:
        if self.keys().isdisjoint(CODES) or key not in coding_of(self).floats:
            raise KeyError(key)
        raise KeyError(
            f'with state_dtype="int8" the state has no {key} to read or to change in place, only '
            "its 8-bit codes. optimizer.get_state(param) gives it in float32, and "
            f"optimizer.set_state(param, {key}=...) replaces it"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def coding_of(keys: Container[str]) -> Coding:
    """For an entry that has codes, or for their keys."""
    return next(each for each in CODINGS if any(key in keys for key in each.keys))


def first_codes(entry: Entry) -> Tensor:
    first: Tensor = entry[coding_of(entry).keys[0]]
    return first


def block_count(elements: int) -> int:
    return -(-elements // BLOCK)


def as_length(elements: int) -> Tensor:
    return torch.tensor(elements, dtype=torch.int64, device="cpu")


def order_of(tensor: Tensor) -> Tensor:
    return torch.tensor(_order(tensor), dtype=torch.int64, device="cpu")


def fault_of(entry: Entry) -> str | None:
    """Why an entry's codes cannot be read. Completes "its ..."."""
    if entry.keys().isdisjoint(CODES):
        return "state has what belongs to 8-bit moments, but none of their codes"
    for key, dtype in {**coding_of(entry).arrays, HEADERS: torch.int64}.items():
        if key not in entry:
            return f"state has 8-bit moments but no {key}, without which they mean nothing"
        if not isinstance(entry[key], Tensor) or entry[key].dtype != dtype:
            return f"{key} is not a tensor of {dtype}"
    m, *others, headers = _arrays(entry)
    if is_spread(entry):
        elements = first_codes(entry).numel()
        fits = headers.shape == m.shape and entry.get(LENGTH, elements) == elements
    elif LENGTH not in entry:
        return f"state has 8-bit moments but no {LENGTH}, without which they mean nothing"
    else:
        fits = headers.shape == (block_count(m.numel()),) and entry[LENGTH] == m.numel()
        fits = fits and sorted(_coded_order(entry)) == sorted(_order(m))
    if fits and all(each.shape == m.shape for each in others):
        return None
    return (
        "8-bit moments have been cut or grown since they were coded, which parts them from their "
        f"{HEADERS}; change them with get_state and set_state, or delete its state"
    )


def is_spread(entry: Entry) -> bool:
    headers, codes = entry[HEADERS], first_codes(entry)
    return bool(headers.shape == codes.shape and type(headers) is type(codes))


def spread_headers(entry: Entry) -> Tensor:
    """A header for each element, on this rank."""
    codes, headers = inner(first_codes(entry)), inner(entry[HEADERS])
    if is_spread(entry):
        return headers
    order = _with_other_axes(_coded_order(entry), codes)
    each = headers.repeat_interleave(BLOCK)[: codes.numel()]
    return each.view([codes.shape[axis] for axis in order]).permute(
        sorted(range(codes.dim()), key=order.__getitem__)
    )


def as_blocks(entry: Entry, like: Tensor) -> list[Tensor] | None:
    """The codes and headers unchanged, if they fall into the blocks of a tensor laid out so."""
    *codes, headers = _arrays(entry)
    if codes[0].shape != like.shape:
        return None
    if not is_spread(entry):
        return [*codes, headers] if _coded_order(entry) == _order(like) else None
    each = _flat(headers, like)
    firsts = each[::BLOCK].clone()
    is_same = torch.equal(firsts.repeat_interleave(BLOCK)[: each.numel()], each)
    return [*codes, firsts] if is_same else None


def floats_of(entry: Entry) -> dict[str, Tensor]:
    """The moments in float32, on the codes' device and placed like them."""
    coding, codes = coding_of(entry), _arrays(entry)[:-1]
    moments = [torch.empty_like(codes[0], dtype=torch.float32) for _ in codes]
    sources = _pieces([*codes, spread_headers(entry).to(codes[0].device)], moments[0])
    for coded, targets in zip(sources, _pieces(moments, moments[0])):
        for target, values in zip(targets, coding.decode(*coded)):
            target.copy_(values)
    return {key: placed_like(first_codes(entry), each) for key, each in zip(coding.floats, moments)}


def encoded(coding: Coding, moments: Sequence[Tensor], like: Tensor) -> list[Tensor]:
    """The codes and headers for a tensor laid out so, on the first moment's device."""
    device = moments[0].device
    codes = [torch.empty_like(like, dtype=each, device=device) for each in coding.arrays.values()]
    headers = []
    for floats, targets in zip(_pieces(moments, like), _pieces(codes, like)):
        *blocks, piece_headers = coding.encode(*(_in_blocks(each.to(device)) for each in floats))
        for target, source in zip(targets, blocks):
            target.copy_(source.view(-1)[: target.numel()])
        headers.append(piece_headers.view(-1))
    return [*codes, torch.cat(headers)]


def _arrays(entry: Entry) -> list[Tensor]:
    return [inner(entry[key]) for key in (*coding_of(entry).keys, HEADERS)]


def _pieces(tensors: Sequence[Tensor], like: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(_flat(each, like).split(_PIECE) for each in tensors)))


def _coded_order(entry: Entry) -> list[int]:
    order: list[int] = (
        entry[ORDER].tolist() if ORDER in entry else _order(inner(first_codes(entry)))
    )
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
