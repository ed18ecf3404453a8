"""The three methods of the Trainer that are wrapped. With other optimizers they act as before."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

from .._base import FusedOptimizer, has_host_state
from .._compat import RELEASE
from ._clipping import can_clip_better, clipping_in_the_step
from ._names import choices
from ._options import check_deepspeed, for_name

Method = Callable[..., Any]


@functools.cache
def adapt(module: ModuleType) -> None:
    """Takes `transformers.trainer`. If that lacks any of this, it raises and changes nothing."""
    kind = module.Trainer
    kind.get_optimizer_cls_and_kwargs, kind.train, kind._load_optimizer_and_scheduler = (
        staticmethod(_knowing_the_names(kind.get_optimizer_cls_and_kwargs)),
        _with_preparation(kind.train, module.TrainerCallback),
        _loading_on_the_host(kind._load_optimizer_and_scheduler),
    )


def _knowing_the_names(choose: Method) -> Method:
    @functools.wraps(choose)
    def wrapper(args: Any, *more: Any, **keywords: Any) -> Any:
        if args.optim not in choices():
            return choose(args, *more, **keywords)
        return for_name(args, more[0] if more else keywords.get("model"))

    return wrapper


def _with_preparation(train: Method, callback_class: type) -> Method:
    @functools.wraps(train)
    def wrapper(self: Any, *args: Any, **keywords: Any) -> Any:
        chosen = getattr(self, "optimizer_cls_and_kwargs", None) or choices().get(self.args.optim)
        kind = chosen and chosen[0]
        if not (isinstance(kind, type) and issubclass(kind, FusedOptimizer)):
            return train(self, *args, **keywords)
        check_deepspeed(self.args, kind.__name__)  # The Trainer would never ask for the class.
        with ExitStack() as adaptations:
            # Only at this event has the optimizer been made, prepared and loaded.
            callback = callback_class()
            callback.on_train_begin = lambda *_, **__: _prepare(self, adaptations)
            self.add_callback(callback)
            try:
                return train(self, *args, **keywords)
            finally:
                self.callback_handler.callbacks.remove(callback)

    return wrapper


def _prepare(trainer: Any, adaptations: ExitStack) -> None:
    adaptations.close()  # With auto_find_batch_size, training begins more than once.
    optimizer = getattr(trainer.optimizer, "optimizer", None)
    if not isinstance(optimizer, FusedOptimizer):  # As under ZeRO, which wraps it once more.
        return
    # FSDP2 has swapped the parameters, and this has the optimizer hook the new ones in time.
    optimizer.zero_grad()
    if can_clip_better(optimizer, trainer.accelerator):
        adaptations.enter_context(clipping_in_the_step(trainer.optimizer, trainer.accelerator))


def _loading_on_the_host(load: Method) -> Method:
    @functools.wraps(load)
    def wrapper(self: Any, checkpoint: Any, *args: Any, **keywords: Any) -> Any:
        if checkpoint is None or not has_host_state(self.optimizer):
            return load(self, checkpoint, *args, **keywords)
        if getattr(self.accelerator, "is_fsdp2", False):
            # To make state to load into, torch would take a step with all gradients on the GPU.
            optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
            optimizer._make_state(lambda param: param.requires_grad)
        with _torch_load_on_the_host():
            return load(self, checkpoint, *args, **keywords)

    return wrapper


@contextmanager
def _torch_load_on_the_host() -> Iterator[None]:
    """On several ranks the Trainer reads the state straight onto the GPU, and has no setting."""
    load = torch.load
    # The file is mapped, so that no rank holds a second copy of the state while it loads.
    on_the_host = {"map_location": "cpu", **({"mmap": True} if RELEASE >= (2, 1) else {})}

    def redirected(file: Any, *args: Any, **keywords: Any) -> Any:
        if isinstance(file, (str, os.PathLike)) and "map_location" in keywords:
            keywords.update(on_the_host)
        return load(file, *args, **keywords)

    vars(torch)["load"] = redirected
    try:
        yield
    finally:
        vars(torch)["load"] = load
