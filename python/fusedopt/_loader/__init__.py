"""Finds the native backend that suits this machine, and imports it.

A module built for another torch can import cleanly and crash later, so the choice is made from
metadata alone. `backends` and `machine` gather the facts, `choice` and `advice` are pure functions
of them, and `loading` acts on the result. Importing this package does not import torch.
"""

from .loading import BackendError, load_backend, name_of

__all__ = ["BackendError", "load_backend", "name_of"]
