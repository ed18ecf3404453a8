"""Matches the names of a model's state_dict() with an optimizer's parameters and with a file."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._distributed import is_dtensor, is_fsdp1s, misfit
from ..state import Member, is_same_kind
from .keeper import Keeper, all_members
from .writing import fault_of_memory

_NAMES_SHOWN = 3


class Item(NamedTuple):
    """One value of the model's state_dict()."""

    names: list[str]  # A tied weight has several.
    value: Any
    is_own: bool  # It is a parameter or a buffer itself, and no extra state or a hook's copy.
    member: Member | None


def listing_of(model: torch.nn.Module, keeper: Keeper) -> tuple[dict[str, Any], list[Item]]:
    """The model's state_dict(), and each of its values once."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    members = {id(member.param): member for member in all_members(keeper)}
    if any(is_fsdp1s(member.param) for member in members.values()):
        raise ValueError(
            "FullyShardedDataParallel has flattened the optimizer's parameters, so they have no "
            "names; shard the model with fully_shard instead"
        )
    # This comes first because it has FSDP2 put its shards back in the place of gathered weights.
    listing = model.state_dict(keep_vars=True)
    own = set(map(id, (*model.parameters(), *model.buffers())))
    if members.keys().isdisjoint(own):
        raise ValueError(
            "none of the optimizer's parameters is in this model. It belongs to another model, or "
            "it has been given copies or flat partitions, as DeepSpeed does"
        )
    items: dict[object, Item] = {}
    for name, value in listing.items():
        key = id(value)
        if isinstance(value, Tensor) and (fault := fault_of_memory(value)):
            raise ValueError(f"the model's {name} {fault}")
        item = Item([], value, key in own, members.get(key))
        items.setdefault(key if item.is_own else name, item).names.append(name)
    for name, param in model.named_parameters():
        if id(param) in members and id(param) not in items:
            raise ValueError(
                f"the model's state_dict(keep_vars=True) drops or copies the parameter {name}, so "
                "its master weights have no name"
            )
    return listing, list(items.values())


def values_for(items: list[Item], given: Any) -> list[Any]:
    """One for each item. A tied weight needs only one of its names, as safetensors saves it."""
    if not isinstance(given, Mapping):
        raise ValueError(f"a state_dict is a dict, not a {type(given).__name__}")
    known = {name for item in items for name in item.names}
    missing = [item.names[0] for item in items if not any(name in given for name in item.names)]
    unknown = [name for name in given if name not in known]
    faults = [f"it lacks {_some(missing)}"] if missing else []
    faults += [f"the model has no {_some(unknown)}"] if unknown else []
    if faults:
        raise _refused(", and ".join(faults))
    return [_value_for(item, given) for item in items]


def _value_for(item: Item, given: Mapping[str, Any]) -> Any:
    values = {name: given[name] for name in item.names if name in given}
    for name, value in values.items():
        if item.is_own and (fault := _fault_of(value, item)):
            raise _refused(f"its {name} {fault}")
    (first_name, first), *others = values.items()
    for name, value in others:
        if value is not first and not _are_equal(first, value):
            raise _refused(f"its {first_name} and {name} differ, but the model ties them")
    return first


def _fault_of(value: Any, item: Item) -> str | None:
    ours = item.value
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__}, not a tensor"
    if value.shape != ours.shape:
        return f"has the shape {tuple(value.shape)}, and the model's has {tuple(ours.shape)}"
    if value.layout != ours.layout:
        return f"has the layout {value.layout}, and the model's has {ours.layout}"
    needs_same_kind = item.member or value.is_complex() or value.is_quantized != ours.is_quantized
    if needs_same_kind and not is_same_kind(value, ours):
        return f"is {value.dtype}, and the model's is {ours.dtype}"
    return fault_of_memory(value) or (misfit(value, ours) if is_dtensor(value) else None)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return not misfit(first, second) and torch.equal(first, second.to(first))


def _some(names: Collection[object]) -> str:
    shown = ", ".join(map(repr, list(names)[:_NAMES_SHOWN]))
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


def _refused(cause: str) -> ValueError:
    return ValueError(f"the state_dict does not fit the model: {cause}. Nothing was changed.")
