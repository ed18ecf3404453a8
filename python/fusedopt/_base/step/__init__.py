"""One update of an optimizer's parameters, from reading them to the launch. Start at updater.py."""

from .captures import STALE_GRAPH
from .stages import Accepted, Stages, state_columns
from .updater import Owner, Updater
from .wrapper import wrapped_step

__all__ = ["STALE_GRAPH", "Accepted", "Owner", "Stages", "Updater", "state_columns", "wrapped_step"]
