"""Has the engine read an optimizer's tensors, and mends the state that it refuses.

The engine accepts a parameter only if its state is exactly as the kernels need it. State that is
missing, or in another place or layout, is made here on the side, and joins the optimizer only once
the whole update is certain to run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._engine import Group, Refusal, Settings, State, Storage, Update, cause_of, refused
from .conform import conformed
from .host_room import check_host_room
from .memory import NO_MEMORY, lacks_memory
from .slots import StateError


def collect(
    read: Callable[[State], Update],
    groups: Sequence[Group],
    settings: Sequence[Settings],
    state: State,
    capturing: bool,
) -> tuple[Update, State]:
    """Returns the update, and the entries that `state` has to take before it runs."""
    update = read(state)
    if not update.refusals:
        return update, {}
    places = places_in(groups, settings)
    for refusal in update.refusals:
        _check_can_mend(refusal, places[refusal[0]][0], groups, capturing)
    mended = mend(sorted(index for index, _, _ in update.refusals), places, groups, state)
    update = read({**state, **mended})
    for index, key, fault in update.refusals:
        raise refused(groups, index, cause_of(key, fault))
    return update, mended


def places_in(
    groups: Sequence[Group], settings: Sequence[Settings]
) -> list[tuple[Tensor, Storage]]:
    return [
        (param, each.storage) for group, each in zip(groups, settings) for param in group["params"]
    ]


def mend(
    indices: Sequence[int],
    places: Sequence[tuple[Tensor, Storage]],
    groups: Sequence[Group],
    state: State,
) -> State:
    check_host_room(places[index] for index in indices)
    mended = {}
    for index in indices:
        param, storage = places[index]
        try:
            mended[param] = conformed(param, state.get(param, {}), storage)
        except StateError as error:
            raise refused(groups, index, error) from None
    return mended


def install(mended: State, state: State) -> None:
    """Users hold on to entries, so those stay the same objects, and whole at every moment."""
    for param, new in mended.items():
        entry = state.setdefault(param, {})
        entry.update(new)
        for key in entry.keys() - new.keys():
            del entry[key]


def _check_can_mend(
    refusal: Refusal, param: Tensor, groups: Sequence[Group], capturing: bool
) -> None:
    index, key, fault = refusal
    if key == "grad" and (grad := param.grad) is not None:
        # Autograd can leave a gradient whose values are not what its memory holds.
        if grad._is_zerotensor():
            param.grad = torch.zeros_like(param)
            return
        if grad.is_conj() or grad.is_neg():
            if lacks_memory(grad):
                raise refused(groups, index, cause_of(key, NO_MEMORY))
            param.grad = grad.clone()
            return
    if key in ("param", "grad"):
        raise refused(groups, index, cause_of(key, fault))
    if capturing:
        cause = f"{cause_of(key, fault)}, and a CUDA graph would make it anew on every replay"
        raise refused(groups, index, f"{cause}; take one step before the capture")
