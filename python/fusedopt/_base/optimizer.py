"""What every fused optimizer does. A subclass names its rule and maps its options to a Hyper."""

import math
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from .._distributed.sharding import Shards
from .._distributed.wrappers import check_norms_are_whole
from .._engine.hyper import CORRECT_MOMENTS, CORRECT_NOTHING, Hyper, Storage, checked
from .._engine.launch import Launch, Outcome, Request, Rule, must_agree
from .._engine.native import Group
from . import checkpoint as _checkpoint
from .collect import collect
from .options import check_capturable, check_numbers, check_options
from .state import master_value

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Loss = TypeVar("Loss")


def options_among(arguments: dict[str, Any]) -> dict[str, Any]:
    """The options in a constructor's `locals()`, so that its signature is their only list."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}


class FusedOptimizer(Optimizer):
    """Options live in the defaults and the groups, since a copy or a pickle drops attributes."""

    _rule: ClassVar[Rule]
    _outcome = Outcome()
    _captured_outcomes: tuple[Outcome, ...] = ()  # A graph's replays go on writing to these.
    _just_loaded = False
    # Options that say which optimizer this is, so that no checkpoint may change them.
    _fixed_options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        defaults[_checkpoint.FORMAT_KEY] = _checkpoint.FORMAT_VERSION
        self._check_group(defaults)
        # Not super(): torch's Adam comes next for some subclasses, and has rules of its own.
        Optimizer.__init__(self, params, defaults)

    @property
    def grad_norm(self) -> Tensor | None:
        """After a step with `max_grad_norm`: the norm before clipping, on the device."""
        return self._outcome.grad_norm

    @grad_norm.setter
    def grad_norm(self, norm: Tensor | None) -> None:
        self._outcome = self._outcome._replace(grad_norm=norm)  # Scripts keep their own norm here.

    def master_params(self) -> list[Tensor]:
        """Float32 copies of the parameters, in order, with the precision of any master weights."""
        return [
            master_value(param, self.state.get(param, {}), self._storage(group))
            for group in self.param_groups
            for param in group["params"]
        ]

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Updates every parameter that has a gradient. If it raises, nothing has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps step() in this. Its profiler scope costs a tenth of a small model's step, so
        it is entered only if a hook or a profiler is there to see it."""
        observed = Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            is_observed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or getattr(torch.autograd.profiler, "_is_profiler_enabled", True)
            )
            return (observed if is_observed else func)(self, *args, **kwargs)

        return step

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        Optimizer.add_param_group(self, param_group)
        group = self.param_groups[-1]
        try:
            self._check_group(group)
            if len(set(map(id, group["params"]))) != len(group["params"]):
                raise ValueError("a parameter appears twice in one group; list each only once")
        except Exception:
            self.param_groups.pop()
            raise
        self._offer_amp_scaling([group])

    def state_dict(self) -> dict[str, Any]:
        # As the first hook, because the user's own hooks may give the checkpoint another form.
        with self.register_state_dict_post_hook(_checkpoint.export, prepend=True):
            return Optimizer.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, it casts no state down, and changes nothing unless all of it fits."""
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            replaced = pre_hook(self, state_dict)
            state_dict = state_dict if replaced is None else replaced
        groups = _checkpoint.merged_groups(
            self.param_groups, state_dict["param_groups"], self._fixed_options
        )
        state = _checkpoint.restored_state(groups, state_dict, self._storage)
        for group in groups:
            self._check_group(group)
        self.__setstate__({"state": state, "param_groups": groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)
        self._just_loaded = True
        self._offer_amp_scaling(self.param_groups)

    def _hyper(self, group: Group) -> Hyper:
        """The numbers that all rules share. A subclass replaces those that are its own."""
        beta1, beta2 = group["betas"]
        limit = group.get("max_grad_norm")
        return Hyper(
            group["lr"],
            beta1,
            beta2,
            eps=group["eps"],
            weight_decay=group["weight_decay"] if group["weight_decay"] != 0 else 0.0,
            max_grad_norm=math.inf if limit is None else limit,
            seed=group.get("seed", 0),
            correction=CORRECT_MOMENTS if group.get("bias_correction", True) else CORRECT_NOTHING,
            decoupled=group.get("decoupled_weight_decay", True),
            maximize=group.get("maximize", False),
            clips=limit is not None,
        )

    def _storage(self, group: Group) -> Storage:
        return Storage(
            group.get("amsgrad", False),
            group.get("master_weights", False),
            group.get("stochastic_rounding", False),
            state_dtype=group.get("state_dtype"),
        )

    def _check_group(self, group: Group) -> None:
        check_options(group)
        check_numbers(self._hyper(group))

    def _offer_amp_scaling(self, groups: list[Group]) -> None:
        """With this attribute, GradScaler leaves unscaling and skipping to the step."""
        for group in groups:
            wanted = group.get("amp_scaling")
            if (group.get("fused") or group.get("capturable")) if wanted is None else wanted:
                self._step_supports_amp_scaling = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self) -> None:
        groups = self.param_groups
        grad_scale = getattr(self, "grad_scale", None)  # GradScaler sets both for one call.
        request = Request(
            self._rule,
            [self._hyper(group) for group in groups],
            sum([len(group["params"]) for group in groups]),
            1.0 if grad_scale is None else grad_scale,
            getattr(self, "found_inf", None),
        )
        shards = Shards.find(groups)
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        try:
            launch = self._prepare(request, shards, capturing)
        except Exception:
            if shards and must_agree(request):
                shards.abstain(self._rule.layerwise, request.param_count)
            raise
        self._outcome = launch.run(shards)
        if capturing:
            self._captured_outcomes += (self._outcome,)

    def _prepare(self, request: Request, shards: Shards | None, capturing: bool) -> Launch:
        """Everything that can refuse the step or run out of memory."""
        groups = self.param_groups
        if capturing:
            check_capturable(groups, request.hypers)
        request.hypers[:] = map(checked, request.hypers)
        clips = request.clips
        check_norms_are_whole(groups, clips, self._rule.layerwise)
        if shards and clips:
            shards.check_can_clip()
        storages = [self._storage(group) for group in groups]
        step, mended = collect(groups, storages, self.state, shards, capturing, self._just_loaded)
        capturable = bool(groups) and groups[0].get("capturable")
        launch = Launch(step, request, self._outcome if capturable else None)
        for param, entry in mended.items():
            self.state.setdefault(param, {}).update(entry)
        self._just_loaded = self._just_loaded and not step.parts
        return launch
