"""What a job works with."""

from dataclasses import dataclass

from ci.host.cache import Cache
from ci.host.engine import Engine
from ci.host.log import Log


@dataclass(frozen=True)
class Workshop:
    cache: Cache
    engine: Engine
    log: Log
