"""One parameter's state, under torch's keys and as floats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._distributed import inner, placed_like, shard_like
from ..._engine import Entry, Scheme
from ..state import (
    LAST_FLOAT32_COUNT,
    Member,
    StateError,
    check_like,
    conformed,
    converted,
    count_from,
    is_same_kind,
    master_value,
    mended,
    outgrown,
)
from .keeper import Keeper, member_for
from .writing import commit, fault_of_memory, refusing, write_weights, writing

_MASTER = "master"


def get_state(keeper: Keeper, param: Tensor) -> dict[str, Tensor]:
    member = member_for(keeper, param)
    keeper._updater.conveyors.drain()
    entry, scheme = keeper.state.get(param, {}), _in_floats(keeper, member)
    if (old := outgrown(param, entry, member.scheme)) is not None:
        # The state is still that of a parameter with the earlier shape.
        shard = torch.zeros_like(inner(old), dtype=param.dtype, device=inner(param).device)
        param = placed_like(old, shard)
    with refusing("read the state", keeper, member):
        copies = conformed(param, entry, scheme, reuse=lambda *_: None)
    if scheme.average_key and scheme.average_key not in copies and old is None:
        copies[scheme.average_key] = master_value(param, entry, scheme)
    return {
        key: copies[key].cpu() if key == scheme.count_key else copies[key]
        for key in _public_keys(scheme)
        if key in copies
    }


def set_state(keeper: Keeper, param: Tensor, values: Mapping[str, Any]) -> None:
    """All values are checked and staged first, and then copied into the tensors that it has."""
    member = member_for(keeper, param)
    with writing(keeper, "set_state()"), refusing("set the state", keeper, member):
        _check(keeper, member, values)
        kept, values = _carried_over(member, keeper.state.get(param, {}), values)
        if (key := member.scheme.average_key) and key in values and key not in kept:
            # Otherwise only an update would make it.
            zeros = torch.zeros_like(inner(param), dtype=values[key].dtype)
            kept = {**kept, key: placed_like(param, zeros)}
        [(_, entry)] = mended([member], keeper.param_groups, {param: kept})
        staged = _staged(member, entry, values)
        master = inner(shard_like(param, values[_MASTER])).clone() if _MASTER in values else None
        commit(keeper, [(member, entry)])
        for key, value in staged.items():
            inner(entry[key]).copy_(value)
        if master is not None:
            write_weights(member, entry, master)


def _in_floats(keeper: Keeper, member: Member) -> Scheme:
    """The parameter's scheme, if its moments were wide and lay beside it."""
    is_double = member.param.dtype in (torch.float64, torch.complex128)
    dtype = "float64" if is_double or member.scheme.moment_dtype == "float64" else "float32"
    group = {**keeper.param_groups[member.group], "state_dtype": dtype}
    return keeper._settings(group).scheme._replace(on_host=False)


def _moment_keys(scheme: Scheme) -> tuple[str, ...]:
    return scheme.float_keys or scheme.moment_keys


def _public_keys(scheme: Scheme) -> list[str]:
    return [key for key in (*_moment_keys(scheme), scheme.average_key, scheme.count_key) if key]


def _check(keeper: Keeper, member: Member, values: Mapping[str, Any]) -> None:
    param, scheme = member.param, member.scheme
    if fault := fault_of_memory(param):
        raise StateError(f"it {fault}")
    rule = keeper._rule_of(keeper.param_groups[member.group])
    squares = {moment.key for moment in rule.moments if moment.is_of_squares}
    known = [*_public_keys(scheme), _MASTER]
    for key, value in values.items():
        if key == "step" and not scheme.count_key:
            raise StateError('Apex\'s classes keep one count for each group, in group["step"]')
        if key not in known:
            raise StateError(f"it has no {key}; the keys are {', '.join(known)}")
        if key == scheme.count_key:
            count_from(value)
            continue
        check_like(param, key, value)
        if fault := fault_of_memory(value):
            raise StateError(f"its {key} {fault}")
        if not is_same_kind(value, param):
            raise StateError(f"its {key} is {value.dtype}")
        if key in squares and not value.is_complex() and (inner(value) < 0).any():
            raise StateError(f"its {key} has values below zero, which no sum of squares can")


def _carried_over(
    member: Member, entry: Entry, values: Mapping[str, Any]
) -> tuple[Entry, Mapping[str, Any]]:
    """What is kept of an entry, and what is written over that. A new shape leaves it no array."""
    scheme = member.scheme
    if (old := outgrown(member.param, entry, scheme)) is None:
        return entry, values
    if missing := [key for key in _moment_keys(scheme) if key not in values]:
        raise StateError(
            f"its state still has the shape {tuple(old.shape)}, so every moment has to be given, "
            f"and {missing[0]} is missing"
        )
    if scheme.count_key and scheme.count_key in entry:
        values = {scheme.count_key: entry[scheme.count_key], **values}
    ours = {*scheme.keys, *scheme.float_keys}
    return {key: value for key, value in entry.items() if key not in ours}, values


def _staged(member: Member, entry: Entry, values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Copies in the entry's own formats, since a value may be a view of the state itself."""
    param, scheme = member.param, member.scheme
    arrays = {key: values[key] for key in values.keys() - {_MASTER, scheme.count_key}}
    shards = {key: inner(shard_like(param, arrays[key])) for key in arrays.keys() & entry.keys()}
    if floats := {key: arrays[key] for key in arrays.keys() & set(scheme.float_keys)}:
        is_whole = len(floats) == len(scheme.float_keys)
        coded = converted(param, floats if is_whole else {**entry, **floats}, scheme)
        keys = coded.keys() & {*scheme.moment_keys, *scheme.block_keys}
        shards.update({key: inner(coded[key]) for key in keys})
    if (key := scheme.count_key) and key in values:
        count = count_from(values[key])
        if count >= LAST_FLOAT32_COUNT:
            entry[key] = entry[key].double()
        shards[key] = torch.tensor(count, dtype=torch.float64, device="cpu")
    elif key and scheme.restarts_count and not arrays.keys().isdisjoint(_moment_keys(scheme)):
        shards[key] = entry[key].clamp(min=1)  # At 0, SGD would take the buffer for a new one.
    return {key: shard.to(inner(entry[key]), copy=True) for key, shard in shards.items()}
