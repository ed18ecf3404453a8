"""Hands an optimizer's tensors to a backend, which checks them all before anything is written.

The backend accepts a parameter only if its state is exactly as the kernels need it. State that is
missing, or in another place or layout, is made here on the side, and joins the optimizer only once
the whole step is certain to run.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .._distributed.dtensor import local
from .._distributed.sharding import Shards
from .._engine.hyper import Storage
from .._engine.native import CPU, Group, Refusal, State, Step
from .._loader import load_backend
from .errors import cause_of, name_of, refused
from .state import StateError, conformed

_gpus_in_use: tuple[int, ...] = ()


def filled_step(fill: Callable[[Step], None]) -> Step:
    """A filled step of a backend that can run on every device that turned up in it."""
    global _gpus_in_use
    backend = load_backend(_gpus_in_use)
    step: Step = backend.Step()
    fill(step)
    for part in step.parts:
        if part.device != CPU and part.device not in _gpus_in_use:
            gpus = tuple(sorted({part.device, *_gpus_in_use}))
            suitable = load_backend(gpus)
            _gpus_in_use = gpus
            if suitable is not backend:
                return filled_step(fill)
    return step


def collect(
    groups: Sequence[Group],
    storages: Sequence[Storage],
    state: State,
    shards: Shards | None,
    capturing: bool,
    just_loaded: bool,
) -> tuple[Step, State]:
    """Returns the step, and the entries that `state` has to take before it runs."""

    def fill(step: Step) -> None:
        first = 0
        for number, group in enumerate(groups):
            params = group["params"]
            params = params if type(params) is list else list(params)
            step.add_group(number, storages[number], first, params, state)
            first += len(params)
        if shards:
            shards.fill(step, storages, state)

    step = filled_step(fill)
    mended: State = {}
    if step.refusals:
        mended = _mend(step.refusals, groups, storages, state, capturing)
        state = {**state, **mended}
        step = filled_step(fill)
        for index, role, fault in step.refusals:
            raise refused(groups, index, cause_of(role, fault))
    if mended or just_loaded:  # Too slow for every step, so only when there is new state.
        _refuse_shared_memory(groups)
    return step, mended


def _mend(
    refusals: list[Refusal],
    groups: Sequence[Group],
    storages: Sequence[Storage],
    state: State,
    capturing: bool,
) -> State:
    slots = [
        (param, storage)
        for group, storage in zip(groups, storages, strict=True)
        for param in group["params"]
    ]
    for index, role, fault in refusals:
        if role == "grad" and _materialize_grad(slots[index][0]):
            continue
        if role in ("param", "grad"):
            raise refused(groups, index, cause_of(role, fault))
        if capturing:
            cause = f"{cause_of(role, fault)}, and a CUDA graph would make it anew on every replay"
            raise refused(groups, index, f"{cause}; take one step before the capture")

    mended = {}
    for index in sorted(index for index, _, _ in refusals):
        param, storage = slots[index]
        try:
            mended[param] = conformed(param, state.get(param, {}), storage)
        except StateError as error:
            raise refused(groups, index, error) from None
    return mended


def _materialize_grad(param: Tensor) -> bool:
    """Autograd can leave a gradient whose values are not what its memory holds."""
    grad = param.grad
    if grad is None or not (grad.is_conj() or grad.is_neg() or grad._is_zerotensor()):
        return False
    param.grad = torch.zeros_like(param) if grad._is_zerotensor() else grad.clone()
    return True


def _refuse_shared_memory(groups: Sequence[Group]) -> None:
    """All parameters are updated at once, so two that overlap would race."""
    everyone = enumerate(param for group in groups for param in group["params"])
    params = {index: local(param) for index, param in everyone if param.grad is not None}
    spans = sorted(
        # The elements of a view with gaps may interleave with another's, but its first cannot.
        (param.get_device(), param.data_ptr(), param.nbytes if param.is_contiguous() else 1, index)
        for index, param in params.items()
        if param.numel() > 0
    )
    for (device, start, size, index), (next_device, next_start, _, other) in pairwise(spans):
        if device == next_device and next_start < start + size:
            cause = f"it shares memory with {name_of(groups, index)}"
            raise refused(groups, other, f"{cause}; tied weights must be one Parameter")
