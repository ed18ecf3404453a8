"""What every fused optimizer does. A subclass names its rule, and maps options to its numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar, Union, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from .. import _compat
from .._distributed import is_elsewhere
from .._engine import Group, Outcome, Rule, Scalar, Settings, Storage
from . import backward, checkpoint
from .collect import install, mend, places_in
from .conform import master_value
from .graphs import STALE_GRAPH
from .host_room import check_host_room
from .numbers import check_numbers, with_checked_numbers
from .options import check_choice, check_options, make_plain, option_names
from .slots import check_can_be_coded, storage_for
from .step_wrapper import wrapped_step
from .updater import Updater

Params = Union[Iterable[Tensor], Iterable[dict[str, Any]], Iterable[tuple[str, Tensor]]]
Loss = TypeVar("Loss")


class FusedOptimizer(Optimizer):
    """Options live in the defaults and the groups, since a copy or a pickle drops attributes."""

    _rule: ClassVar[Rule]
    # The options that _numbers() and _storage() read, beside the betas and those that all share.
    _own_options: ClassVar[tuple[str, ...]] = ()
    # Options that say which optimizer this is, so that no checkpoint may change them.
    _fixed_options: ClassVar[tuple[str, ...]] = ()
    # What a checkpoint that counts no updates is taken to mean. None refuses it.
    _missing_count: ClassVar[int | None] = None
    # Called once the kernels are launched, even if the step is interrupted then.
    _on_launch: Callable[[], None] | None = None

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self._start_in_this_process()
        self._accept(defaults, defaults)
        # Not super(): one of torch's optimizers may come next, and has rules of its own.
        Optimizer.__init__(self, params, defaults)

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
        return self._in_backward.accumulating() if self._in_backward else nullcontext()

    def master_params(self) -> list[Tensor]:
        """Float32 copies of the parameters, in order, with the precision of any master weights."""
        self._updater.window.drain()
        return [
            master_value(param, self.state.get(param, {}), self._storage(group))
            for group in self.param_groups
            for param in group["params"]
        ]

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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        Optimizer.add_param_group(self, param_group)
        try:
            self._accept(param_group, self.defaults)
            backward.check_options(self.param_groups)
            if len(set(map(id, param_group["params"]))) != len(param_group["params"]):
                raise ValueError("a parameter appears twice in one group; list each only once")
        except Exception:
            self.param_groups.pop()
            raise
        param_group[checkpoint.FORMAT_KEY] = 1
        self._updater.has_new_state = True
        backward.Hooks.release(param_group["params"])
        self._follow_options([param_group])

    def state_dict(self) -> dict[str, Any]:
        self._updater.window.drain()
        return _compat.exported_state_dict(self, checkpoint.export)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, it keeps the state's dtypes, and changes nothing unless it all fits."""
        if not isinstance(state_dict, Mapping):
            raise ValueError(f"a checkpoint is a dict, not a {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for pre_hook in _compat.load_hooks(self, "pre"):
            replaced = pre_hook(self, state_dict)
            state_dict = state_dict if replaced is None else replaced
        groups = checkpoint.merged_groups(self.param_groups, state_dict, self._fixed_options)
        checkpoint.check_groups(groups, self._updater.warn_once)
        backward.check_options(groups)
        state = checkpoint.restored_state(
            self._rule, groups, state_dict, self._storage, self._missing_count
        )
        if self._in_backward:
            self._in_backward.end_round()
        graphs = self._updater.graphs
        can_replay = not graphs or graphs.load(self, groups, state, self._settings)
        self.__setstate__({"state": state, "param_groups": groups})
        if not can_replay:
            self._updater.warn_once(STALE_GRAPH)
        for post_hook in _compat.load_hooks(self, "post"):
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._updater.window.drain()
        return Optimizer.__getstate__(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)
        # A class can be made from its own defaults, so they have only what it takes.
        self.defaults.pop(checkpoint.FORMAT_KEY, None)
        if "_updater" not in vars(self):
            self._start_in_this_process()
            if any(group.get("state_device") for group in self.param_groups):
                self._make_state(lambda param: bool(self.state.get(param)))  # To pin it again.
        self._updater.has_new_state = True
        self._follow_options(self.param_groups)

    def _numbers(self, options: Group) -> dict[str, Any]:
        """The rule's own numbers, from options whose ranges have been checked."""
        raise NotImplementedError

    def _storage(self, group: Group) -> Storage:
        return storage_for(self._rule, group)

    def _settings(self, group: Group) -> Settings:
        options = with_checked_numbers(group, self._updater.warn_once)
        return self._rule.settings(
            self._storage(options),
            max_grad_norm=options["max_grad_norm"],
            maximize=bool(options.get("maximize")),
            **self._numbers(options),
        )

    def _accept(self, options: Group, defaults: Group) -> None:
        make_plain(options, option_names(defaults))
        check_options(options)
        check_numbers(options)
        check_choice(options)
        if self._storage(options).block_keys:
            for param in options.get("params", ()):
                check_can_be_coded(param)

    def _start_in_this_process(self) -> None:
        self._updater = Updater(self._rule, self._own_options)
        self._in_backward: backward.InBackward | None = None

    def _follow_options(self, groups: list[Group]) -> None:
        if any(group.get("step_in_backward") for group in groups):
            self._in_backward = self._in_backward or backward.InBackward(self)
            self._in_backward.follow_groups()
        # With this attribute, GradScaler leaves the rest to the step, if only to be refused there.
        for group in groups:
            wanted = group.get("amp_scaling")
            wanted = (group.get("fused") or group.get("capturable")) if wanted is None else wanted
            if wanted or self._in_backward:
                self._step_supports_amp_scaling = True

    def _make_state(self, wanted: Callable[[Tensor], bool]) -> None:
        """Now, and not with each parameter's first update."""
        groups = self.param_groups
        places = places_in(groups, list(map(self._settings, groups)))
        indices = [i for i, (p, _) in enumerate(places) if wanted(p) and not is_elsewhere(p)]
        install(mend(indices, places, groups, self.state), self.state)

    @_compat.never_compiled
    def _update(self) -> None:
        groups, updater = self.param_groups, self._updater
        # GradScaler sets both for one call.
        grad_scale: Scalar | None = getattr(self, "grad_scale", None)
        found_inf: Scalar | None = getattr(self, "found_inf", None)
        ratios = None
        try:
            if self._in_backward:
                ratios = updater.outcome.trust_ratios if self._in_backward.end_round() else None
                self._in_backward.follow_groups()
                updater.window.drain()
                if found_inf is not None:
                    raise RuntimeError(f"{backward.SCALER}. A pass that has run stays applied.")
            params = [p if type(p := group["params"]) is list else list(p) for group in groups]
            updater.update(
                groups, params, self.state, self._settings, grad_scale, found_inf, self._on_launch
            )
            updater.add_ratios(ratios)
        finally:
            updater.window.drain()

    def _begin_round(self) -> None:
        """Before a backward pass updates its first bucket."""
        groups, updater = self.param_groups, self._updater
        updater.window.drain()
        updater.outcome = Outcome()
        places = places_in(groups, list(map(self._settings, groups)))
        check_host_room(
            each for each in places if each[0].requires_grad and each[0] not in self.state
        )

    @_compat.never_compiled
    def _update_some(self, params: list[list[Any]]) -> None:
        ratios = self._updater.outcome.trust_ratios
        # A kernel that waits for the whole GPU would hold up the backward pass's other streams.
        self._updater.update(self.param_groups, params, self.state, self._settings, exclusive=False)
        self._updater.add_ratios(ratios)
