"""The moving averages of the weights, and a model that holds them for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ... import _host
from ..._compat import increment_versions
from ..._distributed import drop_gathered, inner, shard_like
from ..state import Member, StateError, check_like
from .keeper import Keeper, all_members
from .writing import fault_of_memory, refusing


def ema_params(keeper: Keeper) -> list[Tensor]:
    return [param.detach() if kept is None else kept for param, kept in _with_averages(keeper)]


@contextlib.contextmanager
def ema_weights(keeper: Keeper) -> Iterator[None]:
    """The model's own bits wait on the host. Neither the averages nor the low bits are touched."""
    updater = keeper._updater
    if updater.model_holds_averages:
        yield
        return
    pairs = [(param, kept) for param, kept in _with_averages(keeper) if kept is not None]
    params = [param for param, _ in pairs]
    _check_room(params)
    _forget_copies(params)
    with contextlib.ExitStack() as way_back:
        way_back.callback(setattr, updater, "model_holds_averages", False)
        updater.model_holds_averages = True
        for param, average in pairs:
            way_back.callback(_write, param, inner(param).detach().to("cpu", copy=True))
            _write(param, inner(shard_like(param, average)))
        way_back.callback(_forget_copies, params)
        yield


def check_has_averages(members: list[Member]) -> None:
    if not any(member.scheme.average_key for member in members):
        raise ValueError("this optimizer keeps no average of the weights; give it an ema_decay")


def average_of(keeper: Keeper, member: Member) -> Tensor | None:
    """None where the parameter is its own average, as it is before its first update."""
    key = member.scheme.average_key
    average: Tensor | None = keeper.state.get(member.param, {}).get(key) if key else None
    if key and average is not None:
        with refusing("read the average", keeper, member):
            check_like(member.param, key, average)
            for name, tensor in ("it", member.param), (f"its {key}", average):
                if fault := fault_of_memory(tensor):
                    raise StateError(f"{name} {fault}")
    return average


def _with_averages(keeper: Keeper) -> list[tuple[Tensor, Tensor | None]]:
    check_has_averages(members := all_members(keeper))
    keeper._updater.conveyors.drain()
    return [(member.param, average_of(keeper, member)) for member in members]


def _check_room(params: list[Tensor]) -> None:
    needed = sum(shard.numel() * shard.element_size() for shard in map(inner, params))
    if needed > (available := _host.available_bytes()):
        raise RuntimeError(
            f"ema_weights() keeps the model's own weights on the host, which takes "
            f"{needed / 1e9:.3g} GB, and {available / 1e9:.3g} GB are available. "
            "Nothing was changed."
        )


@torch.no_grad()
def _write(param: Tensor, shard: Tensor) -> None:
    inner(param).data.copy_(shard)


def _forget_copies(params: list[Tensor]) -> None:
    """Autograd, autocast and FSDP2 would each go on with the weights that are about to go."""
    increment_versions(params)
    torch.clear_autocast_cache()
    drop_gathered(params)
