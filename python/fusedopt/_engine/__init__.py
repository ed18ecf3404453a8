"""Tensors in, one update out. It knows no optimizer class, and takes any numbers.

    settings = rules.ADAM.settings(Storage(rules.ADAM.moments), beta1=0.9, beta2=0.999)
    update = Update(rules.ADAM, [lr], [settings], [params], state)
    if not update.refusals:
        update.plan()
        update.run()

This module is its front door. Nothing outside the folder imports another.
"""

from . import rules
from .backend import types_among, values_in
from .errors import cause_of, describe, name_of, refused
from .graphs import hold_for_graph, is_capturing, release_ended_graphs
from .host_state import Window, pinned_zeros
from .native import Entry, Group, Refusal, State
from .part import Outcome
from .settings import Rule, Scalar, Settings, Storage
from .skips import SkipCounter
from .update import Columns, Ranks, Squares, Update, has_other_ranks, joint_ratios

__all__ = [
    "Columns",
    "Entry",
    "Group",
    "Outcome",
    "Ranks",
    "Refusal",
    "Rule",
    "Scalar",
    "Settings",
    "SkipCounter",
    "Squares",
    "State",
    "Storage",
    "Update",
    "Window",
    "cause_of",
    "describe",
    "has_other_ranks",
    "hold_for_graph",
    "is_capturing",
    "joint_ratios",
    "name_of",
    "pinned_zeros",
    "refused",
    "release_ended_graphs",
    "rules",
    "types_among",
    "values_in",
]
