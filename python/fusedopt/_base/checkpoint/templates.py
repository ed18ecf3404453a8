"""Notices a checkpoint that was read into this optimizer's own state_dict(), and did not fit it.

torch.distributed.checkpoint loads that way. It fills the tensors that it finds in place, passes
over the other saved ones, and with allow_partial_load leaves alone those that it has nothing for.
Version counters show which it wrote, and the saved options show which it passed over.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._distributed import inner
from ..._engine import Entry, Group, Rule, Scheme
from ..state import AVERAGE, Member, StateError
from ..state.arrays import real_of
from ..state.formats import codes, weights
from .groups import FORMAT_KEY
from .structure import MOMENTS

WAY_OUT = (
    "torch.distributed.checkpoint loads only into the format that an optimizer has. Make this one "
    "with the state_dtype, master_weights, master_bits and amsgrad that the checkpoint was saved "
    "with. To change the format, load that optimizer's state_dict() into another"
)


class _Lent(NamedTuple):
    """One entry. It is held weakly, since some of its tensors are large copies."""

    tensors: dict[str, tuple[weakref.ref[Tensor], int]]  # Each with its version then.
    format: int


class Templates:
    """What the latest state_dict() handed out."""

    def __init__(self) -> None:
        self._lent: dict[int, _Lent] = {}  # By the id of each parameter.
        self._floats: list[Group] = []  # Of each group. A load replaces even those that are equal.
        self.is_distributed = False

    def note(
        self, checkpoint: dict[str, Any], groups: Sequence[Group], is_distributed: bool
    ) -> None:
        self._lent, self._floats, self.is_distributed = {}, [], is_distributed
        for group, saved in zip(groups, checkpoint["param_groups"]):
            self._floats.append({key: v for key, v in saved.items() if type(v) is float})
            for param, key in zip(group["params"], saved["params"]):
                tensors = {
                    name: (weakref.ref(value), _version(value))
                    for name, value in checkpoint["state"].get(key, {}).items()
                    if isinstance(value, Tensor)
                }
                self._lent[id(param)] = _Lent(tensors, saved[FORMAT_KEY])

    def lent_keys(self, param: Tensor, entry: Entry) -> set[str]:
        """Those under which it has the very tensors that were handed out for this parameter."""
        tensors = self._lent[id(param)].tensors if id(param) in self._lent else {}
        return {key for key, (ref, _) in tensors.items() if key in entry and ref() is entry[key]}

    def written_keys(self, param: Tensor, entry: Entry) -> set[str]:
        """Empty unless the entry was handed out, and then loaded into."""
        if not (lent := self.lent_keys(param, entry)):
            return set()
        versions = {key: self._lent[id(param)].tensors[key][1] for key in lent}
        # Other tensors are copies, as cpu_offload=True makes, whose counters started anew. But
        # with another count they have come from elsewhere, as by a broadcast.
        first = -1 if "step" in entry.keys() - lent else 0
        tensors = ((key, value) for key, value in entry.items() if isinstance(value, Tensor))
        return {key for key, value in tensors if _version(value) > versions.get(key, first)}

    def check_some_moment_came(
        self, entries: Sequence[tuple[Tensor, Entry]], saved: Sequence[Group]
    ) -> None:
        """For a checkpoint that has none of this optimizer's moments, and so left no other sign."""
        written = {key for pair in entries for key in self.written_keys(*pair)}
        moments = [inner(e[key]) for p, e in entries for key in MOMENTS & self.lent_keys(p, e)]
        if not MOMENTS.isdisjoint(written) or not any(map(Tensor.numel, moments)):
            return
        if self.is_distributed:
            pairs = [(old[k], new.get(k)) for old, new in zip(self._floats, saved) for k in old]
            was_loaded = not written and len(pairs) > 1 and all(a is not b for a, b in pairs)
        else:  # Counts may also be set by hand or moved, beside moments that need no change.
            in_place = (self.written_keys(*pair) & self.lent_keys(*pair) for pair in entries)
            was_loaded = any("step" in k for k in in_place) and not any(map(Tensor.any, moments))
        if was_loaded:
            raise ValueError(f"no values were loaded for any moment. {WAY_OUT}")

    def as_filled(
        self, member: Member, entry: Entry, saved: Group, rule: Rule, warn: Callable[[str], None]
    ) -> Entry:
        """Without the arrays that may be missing and got no values. Raises for any others."""
        _, param, scheme, _ = member
        if not (self.is_distributed and (written := self.written_keys(param, entry))):
            return entry
        keys = [k for k in entry if (k in MOMENTS and scheme.moment_keys) or k in scheme.keys]
        needless = {*written, *scheme.block_keys}
        if rule.count_if_unknown is not None:
            needless.add("step")
        unfilled = [key for key in keys if key not in needless and inner(entry[key]).numel()]
        may_be_missing = {*scheme.optional_keys} - MOMENTS | {*scheme.weight_keys, AVERAGE}
        for key in unfilled:
            if key not in may_be_missing:
                name = key if key == scheme.count_key else f"moment {key}"
                raise StateError(f"no values were loaded for its {name}. {WAY_OUT}")
            if key in scheme.weight_keys and saved.get("master_weights"):
                # Another library's checkpoint leaves the options as they were lent.
                if saved.get(FORMAT_KEY) != self._lent[id(param)].format or codes.HEADERS in entry:
                    raise StateError(f"no values were loaded for its {key}. {WAY_OUT}")
                warn(
                    f"no values were loaded for {key}, so the master weights start from the "
                    "parameters. If the checkpoint has any, give the master_bits that it has"
                )
        return {key: value for key, value in entry.items() if key not in unfilled}


def check_nothing_was_passed_over(
    param: Tensor, entry: Entry, saved: Group, scheme: Scheme
) -> None:
    """For an entry that has only what the optimizer asked for, and options that ask for more."""
    has_masters = saved.get("master_weights") and weights.format_for(real_of(param.dtype), scheme)
    if has_masters and entry.keys().isdisjoint(weights.KEYS):
        raise StateError(f"its master weights were not loaded. {WAY_OUT}")
    for key in scheme.optional_keys:
        if entry.keys().isdisjoint({key, *scheme.float_keys}):
            raise StateError(f"its moment {key} was not loaded. {WAY_OUT}")
    if scheme.moment_dtype and not scheme.block_keys and saved.get("state_dtype"):
        dtypes = getattr(torch, scheme.moment_dtype), getattr(torch, saved["state_dtype"])
        bits = min(torch.finfo(dtype).bits for dtype in dtypes if dtype.is_floating_point)
        for key in entry.keys() & scheme.moment_keys:
            if entry[key].is_floating_point() and torch.finfo(entry[key].dtype).bits < bits:
                raise StateError(f"its moment {key} was rounded to {entry[key].dtype}. {WAY_OUT}")


def _version(tensor: Tensor) -> int:
    shard = inner(tensor)
    return 0 if shard.is_inference() else shard._version
