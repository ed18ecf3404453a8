"""The wheel factory: matrix.yaml in, audited manylinux wheels and a package index out."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class FactoryError(Exception):
    """A failure whose message tells the user all they need, so it is shown with no traceback."""


def default_cache() -> Path:
    """Keep in step with ci/factory, which puts the factory's own environment there."""
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("FUSEDOPT_CACHE") or Path(caches, "fusedopt-factory"))
