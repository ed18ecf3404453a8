"""Makes an optimizer's state from a checkpoint's, whichever optimizer saved it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ... import _callers
from ..._distributed import inner
from ..._engine import Entry, Group, Rule, Settings, State, lacks_memory, name_of, rules
from ..state import (
    Member,
    StateError,
    check_host_room,
    conformed,
    left_over,
    members_of,
)
from ..state.formats import weights
from . import bitsandbytes
from .counts import with_own_counts
from .groups import FORMAT_KEY
from .structure import MOMENTS
from .templates import WAY_OUT, Templates, check_nothing_was_passed_over

# torch's Adamax and NAdam keep these beside moments that have the names of ours.
_KEYS_OF_OTHER_RULES = ("exp_inf", "mu_product")


class Restored:
    """The state of a checkpoint, on the parameters' devices. Nothing changes until `commit`.

    It shares the tensors that are the optimizer's own already, and copies all others.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        settings: Sequence[Settings],
        checkpoint: dict[str, Any],
        live: State,
        templates: Templates,
        warn: Callable[[str], None],
    ) -> None:
        self._live, self._templates, self._warn = live, templates, warn
        self._has_only_our_keys = _callers.is_distributed_checkpoint()
        self._refills: list[tuple[Tensor, Tensor]] = []
        saved_groups, unclaimed = checkpoint["param_groups"], dict(checkpoint["state"])
        entries: list[Entry] = []
        for group, saved, each in zip(groups, saved_groups, settings):
            originals = [unclaimed.pop(key, {}) for key in saved["params"]]
            entries += with_own_counts(group, saved, originals, each)
        members = [(m, entry) for m, entry in zip(members_of(groups, settings), entries) if entry]
        templates.check_some_moment_came([(m.param, e) for m, e in members], saved_groups)
        check_host_room(
            (m.param, m.scheme) for m, e in members if not templates.lent_keys(m.param, e)
        )
        self._state: dict[Any, Entry] = defaultdict(dict)
        for member, entry in members:
            group, saved = groups[member.group], saved_groups[member.group]
            try:
                entry = self._checked(member, entry, settings[member.group].rule, saved)
                if group.get("master_weights") is False:
                    entry = {key: entry[key] for key in entry if key not in weights.KEYS}
                self._state[member.param] = self._restored(member, entry)
            except StateError as error:
                cause = str(error)
                if self._has_only_our_keys and WAY_OUT not in cause:
                    cause += f". {WAY_OUT}"
                name = name_of(groups, member.number)
                raise ValueError(f"the checkpoint does not fit {name}: {cause}") from None
        self._state.update(unclaimed)  # As in torch, state that belongs to no parameter is kept.

    @torch.no_grad()
    def commit(self) -> State:
        for ours, values in self._refills:
            ours.copy_(values)
        return self._state

    def _checked(self, member: Member, entry: Entry, rule: Rule, saved: Group) -> Entry:
        if bitsandbytes.is_theirs(entry):
            entry = bitsandbytes.translated(entry, rule, saved)
        if rule is rules.SGD:
            entry = _with_dense_buffer(entry)
        if FORMAT_KEY in saved and _is_users_alone(entry):
            return entry
        _check_rule(rule, entry, is_foreign=FORMAT_KEY not in saved)
        written = self._templates.written_keys(member.param, entry)
        if self._has_only_our_keys or ("step" in written and not MOMENTS.isdisjoint(written)):
            check_nothing_was_passed_over(member.param, entry, saved, member.scheme)
        return self._templates.as_filled(member, entry, saved, rule, self._warn)

    def _restored(self, member: Member, entry: Entry) -> Entry:
        param, live = member.param, self._live.get(member.param, {})
        # A distributed checkpoint's tensors stand for the optimizer's own, even if they are copies.
        stand_ins = (
            self._templates.lent_keys(param, entry) if self._templates.is_distributed else ()
        )
        refills = {}

        def reuse(key: str, found: Tensor) -> Tensor | None:
            ours = inner(live[key]) if isinstance(live.get(key), Tensor) else None
            if ours is None or ours.shape != found.shape:
                return None
            if _whereabouts(ours) == _whereabouts(found):
                return ours
            if key in stand_ins and key != "step":
                refills[key] = ours, found
                return ours
            return None

        is_made = not _is_users_alone(entry)
        result = conformed(param, entry, member.scheme, reuse) if is_made else dict(entry)
        if left_over(param, result, member.scheme):  # The next update makes new ones from that.
            for key in result.keys() & set(weights.KEYS) - entry.keys():
                del result[key]
        self._refills += [pair for key, pair in refills.items() if inner(result[key]) is pair[0]]
        for key, value in result.items():
            if value is entry.get(key) and value is not live.get(key):
                result[key] = _following(param, value)
        return result


def _with_dense_buffer(entry: Entry) -> Entry:
    """torch's SGD keeps None where it has no momentum, and a sparse buffer for sparse gradients."""
    entry = dict(entry)
    if (buffer := entry.pop(key := rules.SGD.moments[0].key, None)) is not None:
        entry[key] = buffer.to_dense() if getattr(buffer, "is_sparse", False) else buffer
    return entry


def _is_users_alone(entry: Entry) -> bool:
    """Whether it has only a user's own keys, for a parameter that has had no update yet."""
    return entry.keys().isdisjoint({"step", *MOMENTS})


def _check_rule(rule: Rule, entry: Entry, is_foreign: bool) -> None:
    if rule.keys and entry.keys().isdisjoint(rule.keys + rule.code_keys):
        raise StateError(f"its state has {', '.join(map(str, entry))} but no {rule.keys[0]}")
    # What tells its state from that of a rule with the same moments and more, as Adam to Lion.
    own = {*(moment.key for moment in rule.moments), *rule.code_keys}
    richer = (other for other in rules.ALL if set(rule.keys) < set(other.keys))
    others = [key for other in richer for key in other.keys + other.code_keys]
    if is_foreign and not rule.keys:  # It has no moment to miss, so any array is a sign.
        others += [key for key in entry if key != "step" and isinstance(entry[key], Tensor)]
    for key in (*others, *_KEYS_OF_OTHER_RULES):
        if key in entry and key not in own:
            raise StateError(f"its state has {key}, which belongs to another update rule")
    for key in (moment.key for moment in rule.moments if moment.is_of_squares and is_foreign):
        squares = inner(entry.get(key))
        is_real = isinstance(squares, Tensor) and squares.is_floating_point()
        is_dense = is_real and squares.layout == torch.strided and not squares.is_meta
        if is_dense and not lacks_memory(squares) and (squares < 0).any():
            raise StateError(f"its {key} has values below zero, so it is another update rule's")


def _whereabouts(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.stride(), tensor.is_neg()


def _following(param: Tensor, value: Any) -> Any:
    """A copy of a user's own state, on the parameter's device."""
    if isinstance(value, Tensor):
        return value.detach().to(inner(param).device, copy=True)
    if type(value) is dict:
        return {key: _following(param, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_following(param, item) for item in value)
    return deepcopy(value)
