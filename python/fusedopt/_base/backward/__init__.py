"""What happens to gradients during the backward pass.

A collector hands them to a sink: the applier for `step_in_backward`, or the parker for
`grad_device`. The optimizer talks to follower.py alone.
"""

from .claims import Claim
from .follower import Follower, needs_follower
from .obstacles import OUTBID, check_options

__all__ = ["OUTBID", "Claim", "Follower", "check_options", "needs_follower"]
