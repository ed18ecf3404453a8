"""What the hooks for DeepSpeed and for transformers share. None of it imports torch.

A .pth file (startup.py) sets a tripwire in every process. The first import of the package trips
it and starts a watcher, which patches the package's modules as they are imported.
"""

from .hook import Hook, Status
from .switch import Switch
from .watcher import Watcher

__all__ = ["Hook", "Status", "Switch", "Watcher"]
