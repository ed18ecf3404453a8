"""Calls `enable()` when DeepSpeed is first looked for. This text becomes the .pth file.

It runs at every start of Python, before sys.path is complete, and stays behind when fusedopt is
upgraded or uninstalled. So it imports nothing until it trips, and relies on one public name.
"""

import sys


class FusedoptTripwire:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "deepspeed" or self not in sys.meta_path:  # type: ignore[comparison-overlap]
            return None
        try:
            from fusedopt.deepspeed import enable
        except ImportError:
            return None
        from importlib.util import find_spec

        # A new list, because the import system is still walking the old one.
        sys.meta_path = [f for f in sys.meta_path if type(f).__name__ != type(self).__name__]
        enable()
        return find_spec(name)
