"""Reads and writes a parameter's exact value, which master weights keep in two tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._distributed import inner, placed_like
from ..._engine import Entry, Scheme
from .arrays import as_reals, like, real_of
from .formats import weights


@torch.no_grad()
def master_value(param: Tensor, entry: Entry, scheme: Scheme) -> Tensor:
    """The weight as the next update will read it."""
    dense = inner(param).detach()
    value = dense.to(like(dense, torch.float32), copy=True)
    own = weights.format_for(real_of(dense.dtype), scheme)
    earlier = left_over(param, entry, scheme)
    if earlier and (exact := _before_the_cast(earlier, dense, entry)) is not None:
        as_reals(value).copy_(own.join(*own.split(exact)) if own else exact)
    elif own and own.key in entry:
        extra = as_reals(inner(entry[own.key]).to(value.device))
        as_reals(value).copy_(own.join(as_reals(value), extra))
    return placed_like(param, value)


@torch.no_grad()
def set_master_value(param: Tensor, entry: Entry, scheme: Scheme, exact: Tensor) -> None:
    """`exact` is this rank's share, in float32, with complex numbers as pairs."""
    dense = inner(param).data
    if own := weights.format_for(real_of(dense.dtype), scheme):
        exact, extra = own.split(exact)
        as_reals(inner(entry[own.key])).copy_(extra)
    as_reals(dense).copy_(exact)


def has_low_bits(param: Tensor, scheme: Scheme) -> bool:
    return weights.format_for(real_of(param.dtype), scheme) is not None


def left_over(param: Tensor, entry: Entry, scheme: Scheme) -> weights.WeightFormat | None:
    """The format of an array from before the model was cast, as by `model.float()`."""
    present = (each for each in weights.formats_of(scheme) if entry.get(each.key) is not None)
    return next((each for each in present if each.param_dtype != real_of(param.dtype)), None)


@torch.no_grad()
def carry_low_bits(param: Tensor, old: Entry, new: Entry, scheme: Scheme) -> None:
    """From a left-over array into the parameter, and into its new master weights if it has any."""
    earlier = left_over(param, old, scheme)
    if earlier and (exact := _before_the_cast(earlier, inner(param).detach(), old)) is not None:
        set_master_value(param, new, scheme, exact)


def _before_the_cast(earlier: weights.WeightFormat, dense: Tensor, entry: Entry) -> Tensor | None:
    """None if the array is stale: the parameter has had other values since."""
    current, extra = as_reals(dense), as_reals(inner(entry[earlier.key]).to(dense.device))
    if extra.shape != current.shape:
        return None
    rounded = (extra if earlier.starts_as_param else current).to(earlier.param_dtype)
    is_current = torch.equal(rounded.to(current.dtype), current)
    return earlier.join(rounded.float(), extra) if is_current else None
