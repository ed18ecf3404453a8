"""Calls `enable()` when DeepSpeed is first imported. This text becomes the .pth file.

It runs at every start of Python, before sys.path is complete, and stays behind when fusedopt is
upgraded or uninstalled. So it imports nothing until it trips, and relies on one public name.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class FusedoptTripwire:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        """Finders run under the lock of all imports, so importing here could deadlock."""
        finders: list[object] = [*sys.meta_path]
        if name != "deepspeed" or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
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
        from importlib.util import find_spec

        try:
            from fusedopt.deepspeed import enable
        except ImportError:
            pass
        else:
            enable()
        # A new list, because another thread may be walking the old one.
        sys.meta_path = [f for f in sys.meta_path if type(f).__name__ != "FusedoptTripwire"]
        found = find_spec(spec.name)
        self._loader = spec.loader = found.loader if found else None
        return spec.loader and spec.loader.create_module(spec)
