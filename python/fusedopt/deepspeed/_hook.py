"""Which of DeepSpeed's modules are patched as they are imported, and how."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from importlib.abc import Loader
from types import ModuleType
from typing import Any

from .._hooks import Hook, Status, Switch, Watcher


def enable() -> None:
    """Has DeepSpeed use fusedopt's kernels in this process, for optimizers made from now on.

    It can be called before or after `import deepspeed`, and more than once.
    """
    HOOK.enable()


def status() -> Status:
    """The state of the hook for this process. It imports neither torch nor DeepSpeed."""
    return HOOK.status()


def _soften_probes(all_ops: ModuleType) -> None:
    """Up to 0.19.4 the import asks every op if it could be built, and dies if nvcc is missing."""

    def softened(builder: Any) -> Callable[..., object]:
        def is_compatible(*args: object, **kwargs: object) -> object:
            try:
                return type(builder).is_compatible(builder, *args, **kwargs)
            except Exception:
                return False

        return is_compatible

    # These instances are only ever probed. One that is asked to build still reports the cause.
    for builder in getattr(all_ops, "ALL_OPS", {}).values():
        builder.is_compatible = softened(builder)


def _serve_ops(deepspeed: ModuleType) -> None:
    from ._serving import serve_ops

    serve_ops(deepspeed, HOOK)


def _run_with_or_without_triton(loader: Loader, module: ModuleType) -> None:
    """Triton 3.2 and 3.3 run gcc as soon as a kernel is declared. Training needs none of them."""
    try:
        loader.exec_module(module)
    except Exception as error:
        deepspeed = vars(sys.modules["deepspeed"])
        if not deepspeed.get("HAS_TRITON"):
            raise
        deepspeed["HAS_TRITON"] = False
        loader.exec_module(module)
        logging.getLogger("fusedopt").warning(
            "fusedopt: DeepSpeed's Triton kernels for inference are off, as they failed to "
            "import: %s",
            error,
        )


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "deepspeed.ops.op_builder.all_ops": _soften_probes,
    "deepspeed": _serve_ops,
}
# In older releases `import deepspeed` reaches Triton's kernels through this module.
_TRITON_USER = "deepspeed.model_implementations.transformers.ds_transformer"

HOOK = Hook(
    "deepspeed", Watcher(_PATCHES, {_TRITON_USER: _run_with_or_without_triton}), tuple(Switch)
)
