"""Notices a checkpoint that was read into this optimizer's own state_dict(), and did not fit it.

torch.distributed.checkpoint loads that way. It fills the tensors that it finds in place, passes
over the other saved ones, and with allow_partial_load leaves alone those that it has nothing for.
Version counters show which it wrote, and the saved options show which it passed over.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._distributed import inner
from ..._engine import Entry, Group, Scheme
from ..state import StateError
from ..state.arrays import real_of
from ..state.formats import codes, weights
from .groups import FORMAT_KEY
from .structure import MOMENTS

_WAY_OUT = (
    "torch.distributed.checkpoint loads only into the format that an optimizer has. Make this one "
    "with the state_dtype, master_weights, master_bits and amsgrad that the checkpoint was saved "
    "with. To change the format, load that optimizer's state_dict() into another"
)


class _Lent(NamedTuple):
    step: Tensor  # Held, so that no other tensor gets its id.
    versions: dict[str, tuple[int, int]]  # Of each tensor, with its id.
    format: int


class Templates:
    """The entries of the latest state_dict(), known by their counts."""

    def __init__(self) -> None:
        self._lent: dict[int, _Lent] = {}
        self._is_distributed = False

    def note(self, checkpoint: dict[str, Any], for_any_sharding: bool) -> None:
        self._lent, self._is_distributed = {}, for_any_sharding
        for group in checkpoint["param_groups"]:
            for entry in map(checkpoint["state"].get, group["params"]):
                if entry and isinstance(count := entry.get("step"), Tensor):
                    tensors = {k: v for k, v in entry.items() if isinstance(v, Tensor)}
                    versions = {k: (id(v), _version(v)) for k, v in tensors.items()}
                    self._lent[id(count)] = _Lent(count, versions, group[FORMAT_KEY])

    def has_lent(self, entry: Entry) -> bool:
        return id(entry.get("step")) in self._lent

    def was_filled(self, entry: Entry) -> bool:
        return self.has_lent(entry) and self._was_written(entry, "step")

    def as_filled(
        self, entry: Entry, saved: Group, scheme: Scheme, warn: Callable[[str], None]
    ) -> Entry:
        """Without the arrays that may be missing and got no values. Raises for any others."""
        keys = [key for key in entry if key in MOMENTS or key in scheme.elementwise_keys]
        unfilled = [key for key in keys if self._is_unfilled(entry, key)]
        for key in unfilled:
            if key not in (*scheme.weight_keys, *scheme.optional_keys):
                raise StateError(f"no values were loaded for its moment {key}. {_WAY_OUT}")
            if key in scheme.weight_keys and saved.get("master_weights"):
                # Another library's checkpoint leaves the options as they were lent.
                is_ours = saved.get(FORMAT_KEY) != self._lent[id(entry["step"])].format
                if is_ours or codes.HEADERS in entry:
                    raise StateError(f"no values were loaded for its {key}. {_WAY_OUT}")
                warn(
                    f"no values were loaded for {key}, so the master weights start from the "
                    "parameters. If the checkpoint has any, give the master_bits that it has"
                )
        return {key: value for key, value in entry.items() if key not in unfilled}

    def _was_written(self, entry: Entry, key: str) -> bool:
        lent_id, version = self._lent[id(entry["step"])].versions.get(key, (0, 0))
        # Another tensor is a copy, as cpu_offload=True makes, whose counter started anew.
        return _version(entry[key]) > (version if lent_id == id(entry[key]) else 0)

    def _is_unfilled(self, entry: Entry, key: str) -> bool:
        if not isinstance(entry[key], Tensor) or self._was_written(entry, key):
            return False
        shard = inner(entry[key])
        # Anyone else may have set the count by hand, beside state that needed no change.
        return shard.numel() > 0 and (self._is_distributed or not shard.any())


def check_nothing_was_passed_over(
    param: Tensor, entry: Entry, saved: Group, scheme: Scheme
) -> None:
    """For an entry that has only what the optimizer asked for, and options that ask for more."""
    has_masters = saved.get("master_weights") and weights.format_for(real_of(param.dtype), scheme)
    if has_masters and entry.keys().isdisjoint(weights.KEYS):
        raise StateError(f"its master weights were not loaded. {_WAY_OUT}")
    for key in scheme.optional_keys:
        if key not in entry:
            raise StateError(f"its moment {key} was not loaded. {_WAY_OUT}")
    if scheme.moment_dtype and not scheme.block_keys and saved.get("state_dtype"):
        dtypes = getattr(torch, scheme.moment_dtype), getattr(torch, saved["state_dtype"])
        bits = min(torch.finfo(dtype).bits for dtype in dtypes if dtype.is_floating_point)
        for key in entry.keys() & scheme.moment_keys:
            if entry[key].is_floating_point() and torch.finfo(entry[key].dtype).bits < bits:
                raise StateError(f"its moment {key} was rounded to {entry[key].dtype}. {_WAY_OUT}")


def _version(tensor: Tensor) -> int:
    shard = inner(tensor)
    return 0 if shard.is_inference() else shard._version
