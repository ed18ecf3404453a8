"""What lies around step(), in place of the wrapper that torch gives every optimizer's."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from ..._compat import GLOBAL_POST_HOOKS, GLOBAL_PRE_HOOKS


def wrapped_step(func: Callable[..., Any]) -> Callable[..., Any]:
    """torch's profiler scope costs a tenth of a small model's step, so it is entered only if a hook
    or a profiler is there to see it."""
    observed = Optimizer.profile_hook_step(func)

    @wraps(func)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or GLOBAL_PRE_HOOKS
            or GLOBAL_POST_HOOKS
            or getattr(torch.autograd.profiler, "_is_profiler_enabled", True)
        )
        try:
            return (observed if is_observed else func)(self, *args, **kwargs)
        except BaseException:
            # GradScaler takes these back only after a step that returns.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise

    return step
