"""The wheel factory: matrix.yaml in, audited manylinux wheels and a package index out."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class FactoryError(Exception):
    """A failure whose message tells the user all they need, so it is shown with no traceback."""
