"""Reads matrix.yaml, checks it, and says which wheels it calls for."""

from ci.matrix.model import PROJECT, Distribution, Target, Toolkit
from ci.matrix.selection import Matrix, load
from ci.processors import AARCH64, PROCESSORS, X86_64, Processor

__all__ = [
    "AARCH64",
    "PROCESSORS",
    "PROJECT",
    "X86_64",
    "Distribution",
    "Matrix",
    "Processor",
    "Target",
    "Toolkit",
    "load",
]
