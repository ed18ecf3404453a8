import os
import signal

import pytest

from ci import FactoryError
from ci.host.log import Log


def test_a_failure_shows_its_own_output_and_the_log_keeps_all(tmp_path):
    log = Log(tmp_path / "log")
    log.run("echo", "earlier")
    with pytest.raises(FactoryError, match=r"\Ash ended with status 3:\nthe cause\Z"):
        log.run("sh", "-c", "echo the cause >&2; exit 3")
    assert "earlier\n" in log.path.read_text()


def test_an_interruption_reaches_the_children_of_a_command(tmp_path):
    child = f'trap "echo stopped; exit" TERM; sleep 5 >&2 & kill -USR1 {os.getpid()}; wait'
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    reader, writer = os.pipe()
    try:
        with open(writer, "wb") as output, pytest.raises(KeyboardInterrupt):
            Log(tmp_path / "log").run("sh", "-c", f"sleep 0.2; sh -c '{child}'; :", stdout=output)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    with open(reader, "rb") as output:
        assert output.read() == b"stopped\n"
