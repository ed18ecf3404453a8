"""`for_trainer`, which does from Python what a name in `optim` does."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._options import for_call

if TYPE_CHECKING:
    from torch.optim.optimizer import Optimizer


def for_trainer(
    training_args: Any, name: str = "AdamW", **options: Any
) -> tuple[type[Optimizer], dict[str, Any]]:
    """Returns a value for the Trainer's `optimizer_cls_and_kwargs`.

    The rate, betas, eps and weight decay are those that `training_args` has now. `options` and
    `training_args.optim_args` give any other keyword of the class that `name` names. Muon also
    needs `model`.
    """
    if not hasattr(training_args, "learning_rate"):
        raise TypeError(
            f"for_trainer takes TrainingArguments first, not {type(training_args).__name__}"
        )
    from ._trainer import adapt  # It imports torch.

    result = for_call(training_args, name, options)
    adapt(import_module("transformers.trainer"))
    return result
