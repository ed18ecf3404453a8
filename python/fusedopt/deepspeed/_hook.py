"""Waits for DeepSpeed's modules to be imported, and patches each as soon as it has run."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._switch import Switch, read_switch


def enable() -> None:
    """Has DeepSpeed use fusedopt's kernels in this process, for optimizers made from now on.

    It can be called before or after `import deepspeed`, and more than once.
    """
    if is_active() or read_switch() is Switch.OFF:
        return
    sys.meta_path.insert(0, _Watcher())
    for name, patch in _PATCHES.items():
        if sys.modules.get(name):
            patch(importlib.import_module(name))  # Which waits if another thread is running it.


def is_active() -> bool:
    return any(isinstance(finder, _Watcher) for finder in sys.meta_path)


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

    serve_ops(deepspeed)


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "deepspeed.ops.op_builder.all_ops": _soften_probes,
    "deepspeed": _serve_ops,
}

# In older releases `import deepspeed` reaches Triton's kernels through this module.
_TRITON_USER = "deepspeed.model_implementations.transformers.ds_transformer"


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


class _Watcher(MetaPathFinder):
    def __init__(self) -> None:
        self._asking_the_others: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        watched = name in _PATCHES or name == _TRITON_USER
        if not watched or name in self._asking_the_others or target is not None:
            return None
        self._asking_the_others.add(name)
        try:
            spec = self._ask_the_others(name, path)
        finally:
            self._asking_the_others.remove(name)
        # A namespace package, such as a folder of configs named deepspeed, has no code to patch.
        if spec and spec.loader and spec.origin:
            spec.loader = _PatchingLoader(spec.loader)
        return spec

    def _ask_the_others(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """`importlib.util.find_spec` imports the parent, and a finder that imports can deadlock."""
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


class _PatchingLoader(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        if module.__name__ == _TRITON_USER:
            _run_with_or_without_triton(self._loader, module)
        else:
            self._loader.exec_module(module)
            _PATCHES[module.__name__](module)
