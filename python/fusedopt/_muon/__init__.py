"""Muon (Jordan et al., 2024). docs/muon.md describes it.

optimizer.py   the class
groups.py      sorts a model's parameters
matrices.py    how a parameter is cut into matrices
jobs.py        what there is to do for a parameter, or for a part of a large one
schedule.py    deals those out to waves, which bound the memory, and to ranks
stages.py      the order of each wave's work
scratch.py     the memory that the waves use in turn
passes.py      the two passes over a wave's elements
exchange.py    brings the shards of a matrix to one rank, and back
iteration.py   the Newton-Schulz iteration between the passes
products.py    its matrix products
"""

from .groups import muon_groups
from .optimizer import Muon

__all__ = ["Muon", "muon_groups"]
