"""Which modules of transformers are patched as they are imported, if they are recognized."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

from .._hooks import Hook, Status, Watcher

_OLDEST = (4, 40)
objections: list[str] = []  # To this release of transformers.


def enable() -> None:
    """Has `TrainingArguments` take fusedopt's names as `optim` in this process.

    It can be called before or after `import transformers`, and more than once.
    """
    HOOK.enable()


def status() -> Status:
    """The state of the hook for this process. It imports neither torch nor transformers."""
    return HOOK.status()


def _add_names(training_args: ModuleType) -> None:
    from ._names import add_to

    add_to(training_args.OptimizerNames)


def _adapt_trainer(trainer: ModuleType) -> None:
    from ._trainer import adapt

    adapt(trainer)


def _attempt(patch: Callable[[ModuleType], None], module: ModuleType) -> None:
    """Whatever goes wrong, those who do not use fusedopt's names must be able to train."""
    if objections:
        return
    version = getattr(sys.modules["transformers"], "__version__", "")
    try:
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            raise RuntimeError("the oldest release that is served is {}.{}".format(*_OLDEST))
        patch(module)
    except Exception as error:
        objections.append(str(error))
        logging.getLogger("fusedopt").warning(
            "fusedopt: transformers %s is not recognized (%s), so optim=fusedopt_... will not "
            "work. Other optimizers are not affected. Upgrade the older of the two packages, or "
            "run: python -m fusedopt.transformers disable",
            version,
            error,
        )


HOOK = Hook(
    "transformers",
    Watcher(
        {
            "transformers.training_args": partial(_attempt, _add_names),
            "transformers.trainer": partial(_attempt, _adapt_trainer),
        }
    ),
)
