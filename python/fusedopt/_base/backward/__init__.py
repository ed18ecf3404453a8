"""What happens to gradients during the backward pass. A collector hands them to a sink."""

from .applier import Applier
from .claims import Claim
from .obstacles import OUTBID, check_options

__all__ = ["OUTBID", "Applier", "Claim", "check_options"]
