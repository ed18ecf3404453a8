"""A parameter's state: which arrays it has, how they are made, and how they change format."""

from .arrays import (
    AVERAGE,
    StateError,
    as_reals,
    check_can_be_coded,
    check_like,
    is_same_kind,
    scheme_for,
)
from .conform import LAST_FLOAT32_COUNT, conformed, count_from
from .convert import converted
from .formats import codes
from .formats.codes import CodedEntry
from .host_room import check_host_room, host_bytes
from .masters import has_low_bits, left_over, master_value, set_master_value
from .mend import Member, install, members_of, mended, outgrown
from .movers import has_host_state, restrain_movers

__all__ = [
    "AVERAGE",
    "LAST_FLOAT32_COUNT",
    "CodedEntry",
    "Member",
    "StateError",
    "as_reals",
    "check_can_be_coded",
    "check_host_room",
    "check_like",
    "codes",
    "conformed",
    "converted",
    "count_from",
    "has_host_state",
    "has_low_bits",
    "host_bytes",
    "install",
    "is_same_kind",
    "left_over",
    "master_value",
    "members_of",
    "mended",
    "outgrown",
    "restrain_movers",
    "scheme_for",
    "set_master_value",
]
