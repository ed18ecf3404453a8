"""Waits for modules to be imported, and patches each as soon as it has run."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]
Runner = Callable[[Loader, ModuleType], None]


class Watcher(MetaPathFinder):
    """A patch follows its module's code. A runner has to run that code itself."""

    def __init__(
        self, patches: Mapping[str, Patch], runners: Mapping[str, Runner] | None = None
    ) -> None:
        self._patches = patches
        self._runners = {**dict.fromkeys(patches, self._run_and_patch), **(runners or {})}
        self._asking_the_others: set[str] = set()

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name, patch in self._patches.items():
            if sys.modules.get(name):
                patch(importlib.import_module(name))  # Which waits if another thread is running it.

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._runners or name in self._asking_the_others or target is not None:
            return None
        self._asking_the_others.add(name)
        try:
            spec = self._ask_the_others(name, path)
        finally:
            self._asking_the_others.remove(name)
        # A namespace package, such as a folder of configs named deepspeed, has no code to patch.
        if spec and spec.loader and spec.origin:
            spec.loader = _PatchingLoader(spec.loader, self._runners[name])
        return spec

    def _ask_the_others(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """`importlib.util.find_spec` imports the parent, and a finder that imports can deadlock."""
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)

    def _run_and_patch(self, loader: Loader, module: ModuleType) -> None:
        loader.exec_module(module)
        self._patches[module.__name__](module)


class _PatchingLoader(Loader):
    def __init__(self, loader: Loader, runner: Runner) -> None:
        self._loader, self._runner = loader, runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._runner(self._loader, module)
