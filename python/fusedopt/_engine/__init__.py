"""Tensors in, one update out. It knows no optimizer class, and takes any numbers.

    settings = rules.ADAM.settings(Scheme(rules.ADAM.keys), beta1=0.9, beta2=0.999)
    update = Update([lr], [settings], [params], state)
    if not update.refusals:
        update.plan()
        update.run()

This module is its front door. Nothing outside the folder imports another.
"""

from . import rules
from .backend import types_among, values_in
from .conveyors import Conveyors
from .errors import cause_of, describe, name_of, refused, refused_alone
from .extent import NO_MEMORY, lacks_memory, span_of
from .graph_memory import hold_for_graph, is_capturing, release_ended_graphs
from .matrices import normalizing, reflecting
from .native import Entry, Group, Refusal, State
from .outcome import Outcome, joined
from .pinned import address_on, pinned_zeros
from .rollback import ROLLBACK_ROLES, roll_back
from .settings import Rule, Scalar, Scheme, Settings
from .skips import SkipCounter
from .update import Calls, Columns, Ranks, Squares, Update, Verdict, has_other_ranks

__all__ = [
    "NO_MEMORY",
    "ROLLBACK_ROLES",
    "Calls",
    "Columns",
    "Conveyors",
    "Entry",
    "Group",
    "Outcome",
    "Ranks",
    "Refusal",
    "Rule",
    "Scalar",
    "Scheme",
    "Settings",
    "SkipCounter",
    "Squares",
    "State",
    "Update",
    "Verdict",
    "address_on",
    "cause_of",
    "describe",
    "has_other_ranks",
    "hold_for_graph",
    "is_capturing",
    "joined",
    "lacks_memory",
    "name_of",
    "normalizing",
    "pinned_zeros",
    "reflecting",
    "refused",
    "refused_alone",
    "release_ended_graphs",
    "roll_back",
    "rules",
    "span_of",
    "types_among",
    "values_in",
]
