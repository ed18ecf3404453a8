"""What every fused optimizer does. A subclass names its rule, and maps options to its numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar, TypeVar, Union, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from .. import _callers, _compat
from .._distributed import is_elsewhere
from .._engine import Group, Rule, Scalar, Scheme, Settings
from . import access, backward, checkpoint, groups, options
from .scaling import HandlesScaling
from .state import (
    CodedEntry,
    check_can_be_coded,
    install,
    master_value,
    mended,
    restrain_movers,
    scheme_for,
)
from .step import STALE_GRAPH, Stages, Updater, wrapped_step

Params = Union[Iterable[Tensor], Iterable[dict[str, Any]], Iterable[tuple[str, Tensor]]]
Loss = TypeVar("Loss")


class FusedOptimizer(Optimizer):
    """Options live in the defaults and the groups, since a copy or a pickle drops attributes."""

    _rule: ClassVar[Rule]
    # The options that _numbers() and _scheme() read, beside those that all share.
    _own_options: ClassVar[tuple[str, ...]] = ()
    # Options that say which optimizer this is, so that no checkpoint may change them.
    _fixed_options: ClassVar[tuple[str, ...]] = ()
    _step_supports_amp_scaling = HandlesScaling()
    _adopted: list[Group]  # The options of storage that a checkpoint gave each group.

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self._start_in_this_process()
        self._accept(defaults, defaults)
        self._has_all_groups = False  # What spans the groups is checked once, at the end.
        # Not super(): one of torch's optimizers may come next, and has rules of its own.
        Optimizer.__init__(self, params, defaults)
        self._has_all_groups = True
        _check_across(self.param_groups)
        self._follow(self.param_groups)

    @property
    def grad_norm(self) -> Tensor | None:
        """After a step with `max_grad_norm`: the norm before clipping, on the device."""
        return self._updater.outcome.grad_norm

    @grad_norm.setter
    def grad_norm(self, norm: Tensor | None) -> None:
        """Scripts keep their own norm here."""
        self._updater.outcome = self._updater.outcome._replace(grad_norm=norm)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a norm that was not finite. This waits for the GPU."""
        return self._updater.skips.total()

    def accumulating(self) -> AbstractContextManager[None]:
        """Backward passes in here only add to the gradients, even with `step_in_backward`."""
        return self._follower.accumulating() if self._follower else nullcontext()

    def master_params(self) -> list[Tensor]:
        """Float32 copies of the parameters, in order, with the precision of any master weights."""
        self._updater.check_own_weights("master_params()")
        self._updater.conveyors.drain()
        members = access.all_members(self)
        return [master_value(m.param, self.state.get(m.param, {}), m.scheme) for m in members]

    def ema_params(self) -> list[Tensor]:
        """The averages themselves, in order. A parameter that has none stands for its own."""
        return access.ema_params(self)

    def ema_weights(self) -> AbstractContextManager[None]:
        """The parameters hold their averages in here, and their own bits again afterwards."""
        return access.ema_weights(self)

    def get_state(self, param: Tensor) -> dict[str, Tensor]:
        """Copies of a parameter's state under torch's keys, in float32 whatever the format."""
        return access.get_state(self, param)

    def set_state(self, param: Tensor, **values: Tensor | float) -> None:
        """Takes any of the keys of `get_state`, and `master`. If it raises, nothing has changed."""
        access.set_state(self, param, values)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    @_compat.taking_the_scaler
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Updates every parameter that has a gradient. If it raises, nothing has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    profile_hook_step = staticmethod(wrapped_step)

    # Accelerate looks for the keyword in the signature. The default is torch's.
    def zero_grad(self, set_to_none: bool = _compat.RELEASE >= (2, 0)) -> None:
        Optimizer.zero_grad(self, set_to_none)
        if self._follower:
            self._follower.follow_groups()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        groups.complete(param_group, self.defaults, self.param_groups)
        self._accept(param_group, self.defaults)
        if self._has_all_groups:
            _check_across([*self.param_groups, param_group])
        param_group[checkpoint.FORMAT_KEY] = 1
        self.param_groups.append(param_group)
        if self._has_all_groups:
            self._follow([param_group])

    def state_dict(self) -> dict[str, Any]:
        self._updater.check_own_weights("The optimizer's state_dict()")
        self._updater.conveyors.drain()
        for_any_sharding = _callers.is_distributed_checkpoint()

        def export(saved: dict[str, Any]) -> None:
            checkpoint.export(saved, self.param_groups, self._settings, for_any_sharding)
            self._templates.note(saved, self.param_groups, for_any_sharding)

        with checkpoint.without_strays(self.param_groups, self.state, self._updater.warn_once):
            return _compat.exported_state_dict(self, export)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, it keeps the state's dtypes, and changes nothing unless it all fits."""
        self._updater.check_own_weights("The optimizer's load_state_dict()")
        if not isinstance(state_dict, Mapping):
            raise ValueError(f"a checkpoint is a dict, not a {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for pre_hook in _compat.load_hooks(self, "pre"):
            replaced = pre_hook(self, state_dict)
            state_dict = state_dict if replaced is None else replaced
        checkpoint.check_structure(state_dict)
        state_dict = checkpoint.in_order_of(self.param_groups, state_dict)
        notes: list[str] = []  # These are worth telling only if the load goes ahead.
        merged, adopted = checkpoint.merged_groups(self, state_dict, self._adopted, notes.append)
        backward.check_options(merged)
        settings = list(map(self._settings, merged))
        self._updater.conveyors.drain()
        restored = checkpoint.Restored(
            merged, settings, state_dict, self.state, self._templates, notes.append
        )
        for note in notes:
            self._updater.warn_once(note, stacklevel=3)
        self._replace(merged, restored.commit())
        self._adopted = adopted
        for post_hook in _compat.load_hooks(self, "post"):
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._updater.check_own_weights("A copy or a pickle of the optimizer")
        self._updater.conveyors.drain()
        return checkpoint.marked(Optimizer.__getstate__(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_new_here = "_updater" not in vars(self)
        Optimizer.__setstate__(self, checkpoint.upgraded(state) if "defaults" in state else state)
        # A class can be made from its own defaults, so they have only what it takes.
        self.defaults.pop(checkpoint.FORMAT_KEY, None)
        if is_new_here:
            self._start_in_this_process()
            if any(group.get("state_device") for group in self.param_groups):
                self._make_state(lambda param: bool(self.state.get(param)))  # To pin it again.
        self._follow(self.param_groups)

    def _rule_of(self, group: Group) -> Rule:
        return self._rule

    def _numbers(self, options: Group) -> dict[str, Any]:
        """The rule's own numbers, from options that have been checked."""
        raise NotImplementedError

    def _scheme(self, options: Group) -> Scheme:
        return scheme_for(self._rule_of(options), options)

    def _settings(self, group: Group) -> Settings:
        checked = options.checked(group, self._updater.warn_once)
        return self._rule_of(checked).settings(
            self._scheme(checked),
            max_grad_norm=checked.get("max_grad_norm"),
            maximize=bool(checked.get("maximize")),
            ema_decay=0.0 if (decay := checked.get("ema_decay")) is None else decay,
            **self._numbers(checked),
        )

    def _stages(self, params: list[list[Any]], applied: Container[int]) -> Stages | None:
        """For one update, whose arguments these are."""
        return None

    def _with_the_update(self, found_inf: Scalar | None) -> Sequence[partial[Any]]:
        """Calls of builtins that are to happen if and only if the kernels are launched."""
        return ()

    def _start_in_this_process(self) -> None:
        self._updater = Updater(self._own_options)
        self._templates = checkpoint.Templates()
        self._adopted = []
        self._claim = backward.Claim(self)
        self._follower: backward.Follower | None = None
        self._has_all_groups = True

    def _accept(self, group: Group, defaults: Group) -> None:
        options.make_plain(group, {*defaults, *options.OPTIONS})
        checked = options.check_values(group)
        options.check_together(checked)
        options.check_choice(checked)
        if self._scheme(checked).block_keys:
            for param in group.get("params", ()):
                check_can_be_coded(param)

    def _follow(self, new_groups: list[Group]) -> None:
        self._updater.conveyors.state_bytes = None
        if isinstance(self.state, defaultdict) and any(g.get("state_dtype") for g in new_groups):
            self.state.default_factory = CodedEntry
        self._claim.extend(id(param) for group in new_groups for param in group["params"])
        if any(group.get("state_device") for group in new_groups):
            restrain_movers()
        if backward.needs_follower(new_groups):
            self._follower = self._follower or backward.Follower(self, self._updater, self._claim)
            self._follower.follow_groups()

    def _replace(self, new_groups: list[Group], state: dict[Tensor, Any]) -> None:
        if self._follower:
            self._follower.start_afresh()
        captures = self._updater.captures
        can_replay = not captures or captures.load(self, new_groups, state, self._settings)
        self.__setstate__({"state": state, "param_groups": new_groups})
        if not can_replay:
            self._updater.warn_once(STALE_GRAPH)

    def _make_state(self, wanted: Callable[[Tensor], bool]) -> None:
        """Now, and not with each parameter's first update."""
        members = access.all_members(self)
        members = [each for each in members if wanted(each.param) and not is_elsewhere(each.param)]
        install(mended(members, self.param_groups, self.state), self.state)

    @_compat.never_compiled
    def _update(self) -> None:
        updater = self._updater
        updater.check_own_weights("step()")
        # GradScaler sets both for one call.
        grad_scale: Scalar | None = getattr(self, "grad_scale", None)
        found_inf: Scalar | None = getattr(self, "found_inf", None)
        outcomes, applied = self._follower.before_step(found_inf) if self._follower else ([], ())
        if self._claim.may_be_overruled and self._claim.is_overruled():
            updater.warn_once(backward.OUTBID)
        params = [p if type(p := g["params"]) is list else list(p) for g in self.param_groups]
        then = self._with_the_update(found_inf)
        try:
            outcomes.append(updater.update(self, params, grad_scale, found_inf, then, applied))
        finally:
            updater.conveyors.drain()
        updater.end_step(outcomes)


def _check_across(all_groups: Sequence[Group]) -> None:
    groups.check_disjoint(all_groups)
    backward.check_options(all_groups)
