"""Calls a hook's `enable()` when its package is first imported. This text becomes the .pth file.

It runs at every start of Python, before sys.path is complete, and stays behind when fusedopt is
upgraded or uninstalled. So it imports nothing until it trips, and relies on one public name.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class Tripwire:
    """Not FusedoptTripwire: the files of earlier releases remove every finder of that name."""

    def __init__(self, package: str) -> None:
        self.fusedopt_awaits = package

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        """Finders run under the lock of all imports, so importing here could deadlock."""
        if name != self.fusedopt_awaits:
            return None
        finders: list[object] = [*sys.meta_path]
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if spec.loader and spec.origin:
                    spec.loader = EnablingLoader(spec.loader)
                return spec
        return None


class EnablingLoader:
    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: "ModuleSpec") -> object:
        from importlib import import_module
        from importlib.util import find_spec

        try:
            hook = import_module(f"fusedopt.{spec.name}")
        except ImportError:
            pass
        else:
            hook.enable()
        # A new list, because another thread may be walking the old one.
        sys.meta_path = [f for f in sys.meta_path if getattr(f, "fusedopt_awaits", "") != spec.name]
        found = find_spec(spec.name)
        self._loader = spec.loader = found.loader if found else None
        return spec.loader and spec.loader.create_module(spec)
