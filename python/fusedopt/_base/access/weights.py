"""A model's weights in float32, by name.

Weights are joined with their low bits, and split from them, on the host. On a GPU the temporaries
would take several times the tensor, in a run that may have filled it.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from ..._distributed import gathered, inner, is_dtensor, is_elsewhere, own_share, shard_like
from ..state import Member, check_like, has_low_bits, master_value, mended
from .averages import average_of, check_has_averages
from .keeper import Keeper, all_members, keeper_behind
from .names import Item, listing_of, values_for
from .writing import commit, refusing, write_weights, writing

_WIDER = {
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
    torch.complex32: torch.complex64,
}


@torch.no_grad()
def float32_state_dict(
    model: torch.nn.Module, optimizer: Optimizer, average: bool = False
) -> dict[str, Any]:
    """A copy of `model.state_dict()` on the host, in float32, with the optimizer's master weights.

    With `average` it has the moving averages of those instead.
    Sharded tensors are gathered whole, so every rank has to call it.
    """
    keeper = keeper_behind(optimizer)
    if average:
        check_has_averages(all_members(keeper))
    else:
        keeper._updater.check_own_weights("float32_state_dict() without average=True")
    keeper._updater.conveyors.drain()
    listing, items = listing_of(model, keeper)
    result = copy.copy(listing)  # It keeps the order, and the versions that modules load by.
    for item in items:
        if is_elsewhere(item.value):
            for name in item.names:
                del result[name]
        else:
            result.update(dict.fromkeys(item.names, _exported(keeper, item, average)))
    return result


def load_float32_state_dict(
    model: torch.nn.Module, optimizer: Optimizer, state_dict: Mapping[str, Any]
) -> None:
    """Like `model.load_state_dict`, but master weights get the bits that the model cannot hold.

    It changes nothing unless every name and shape fits. The rest of the state stays as it is.
    """
    keeper = keeper_behind(optimizer)
    with writing(keeper, "load_float32_state_dict()"):
        _, items = listing_of(model, keeper)
        pairs = zip(items, values_for(items, state_dict))
        here = [(item, value) for item, value in pairs if not is_elsewhere(item.value)]
        members = [i.member for i, _ in here if i.member and _needs_entry(keeper, i.member)]
        entries = mended(members, keeper.param_groups, keeper.state)
        # Only the modules know how to load these, and they may refuse, so these go first.
        if others := {item.names[0]: value for item, value in here if not item.is_own}:
            model.load_state_dict(others, strict=False)
        commit(keeper, entries)
        for (_, tensor, is_own, member), value in here:
            if member:
                entry = keeper.state.get(tensor, {})
                write_weights(member, entry, own_share(tensor, value).cpu())
            elif is_own:
                inner(tensor).copy_(own_share(tensor, value))


def _exported(keeper: Keeper, item: Item, average: bool) -> Any:
    tensor = item.value
    if not isinstance(tensor, Tensor):
        return copy.deepcopy(tensor)
    kept = average_of(keeper, item.member) if average and item.member else None
    shard = (
        inner(tensor if kept is None else shard_like(tensor, kept)).detach().to("cpu", copy=True)
    )
    if item.member and kept is None and shard.dtype not in (torch.float64, torch.complex128):
        shard = _master(keeper, item.member, shard)
    shard = shard.to(_WIDER.get(shard.dtype, shard.dtype))
    whole = gathered(tensor, shard) if is_dtensor(tensor) else shard
    return whole.contiguous() if whole.layout == torch.strided else whole  # For safetensors.


def _master(keeper: Keeper, member: Member, on_host: Tensor) -> Tensor:
    entry = keeper.state.get(member.param, {})
    with refusing("read the master weights", keeper, member):
        for key in entry.keys() & set(member.scheme.weight_keys):
            check_like(member.param, key, entry[key])
    return master_value(on_host, entry, member.scheme)


def _needs_entry(keeper: Keeper, member: Member) -> bool:
    """A frozen parameter may never get state, and its low bits alone are not worth the moments."""
    param = member.param
    is_trained = param.requires_grad and has_low_bits(param, member.scheme)
    return is_trained or bool(keeper.state.get(param))
