"""Reads matrix.yaml, checks it, and says which wheels it calls for."""

from ci.matrix.model import PROJECT, Distribution, Matrix, Target, Toolkit, load

__all__ = ["PROJECT", "Distribution", "Matrix", "Target", "Toolkit", "load"]
