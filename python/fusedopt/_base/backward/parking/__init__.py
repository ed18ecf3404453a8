"""Gradients on the host. parker.py says how it works."""

from .parker import Parker

__all__ = ["Parker"]
