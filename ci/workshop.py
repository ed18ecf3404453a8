"""What a job works with."""

from dataclasses import dataclass

from ci.cache import Cache
from ci.engine import Engine
from ci.log import Log


@dataclass(frozen=True)
class Workshop:
    cache: Cache
    engine: Engine
    log: Log
