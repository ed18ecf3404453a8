"""How the factory's and the installer's commands end."""

import signal
import sys
from collections.abc import Callable

from ci import FactoryError


def exit_status(command: Callable[[], None]) -> int:
    try:
        command()
    except (FactoryError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted; what was finished is in the cache for the next run", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def stop_as_on_ctrl_c() -> None:
    """A cancelled job or a closed terminal then cleans up too. nohup still holds."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
