"""Hands an optimizer's tensors to a backend, which checks them all before anything is written.

The backend accepts a parameter only if its state is exactly as the kernels need it. State that is
missing, or in another place or layout, is made here on the side, and joins the optimizer only once
the whole step is certain to run.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor

from ._dtensor import local
from ._errors import cause_of, name_of, refused
from ._hyper import Storage
from ._loader import load_backend
from ._native import CPU, Group, Refusal, State, Step
from ._sharding import Shards
from ._state import StateError, conformed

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
    if not step.refusals:
        return step, {}
    mended = _mend(step.refusals, groups, storages, state, capturing)
    state = {**state, **mended}
    step = filled_step(fill)
    for index, role, fault in step.refusals:
        raise refused(groups, index, cause_of(role, fault))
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
        grad = getattr(slots[index][0], "grad", None)
        if role == "grad" and grad is not None and (grad.is_conj() or grad.is_neg()):
            slots[index][0].grad = grad.resolve_conj().resolve_neg()  # Autograd can leave these.
        elif role in ("param", "grad"):
            raise refused(groups, index, cause_of(role, fault))
        elif capturing:
            cause = f"{cause_of(role, fault)}, and a CUDA graph would make it anew on every replay"
            raise refused(groups, index, f"{cause}; take one step before the capture")
    indices = sorted(index for index, _, _ in refusals)
    _refuse_shared_memory(groups, {index: local(slots[index][0]) for index in indices})

    mended = {}
    for index in indices:
        param, storage = slots[index]
        try:
            mended[param] = conformed(param, state.get(param, {}), storage)
        except StateError as error:
            raise refused(groups, index, error) from None
    return mended


def _refuse_shared_memory(groups: Sequence[Group], params: dict[int, Tensor]) -> None:
    """All parameters are updated at once, so two that overlap would race."""
    spans = sorted(
        # The elements of a view with gaps may interleave with another's, but its first cannot.
        (param.get_device(), param.data_ptr(), param.nbytes if param.is_contiguous() else 1, index)
        for index, param in params.items()
        if param.numel() > 0
    )
    for (device, start, size, index), (next_device, next_start, _, other) in pairwise(spans):
        if device == next_device and next_start < start + size:
            raise refused(groups, other, f"it shares memory with {name_of(groups, index)}")
