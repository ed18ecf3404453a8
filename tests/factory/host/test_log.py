import os
import subprocess
import sys

import pytest

from ci import FactoryError
from ci.host.log import Log

WAITS_TO_BE_STOPPED = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
print("stopped" if signal.sigtimedwait([signal.SIGTERM], 60) else "left running")
"""


def test_a_failure_shows_its_own_output_and_the_log_keeps_all(tmp_path):
    log = Log(tmp_path / "log")
    log.run("echo", "earlier")
    with pytest.raises(FactoryError, match=r"\Ash ended with status 3:\nthe cause\Z"):
        log.run("sh", "-c", "echo the cause >&2; exit 3")
    assert "earlier\n" in log.path.read_text()


def test_an_interruption_reaches_the_children_of_a_command(tmp_path, monkeypatch):
    def interrupt_once_ready(process):
        monkeypatch.undo()
        assert reader.readline() == b"ready\n"
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess.Popen, "wait", interrupt_once_ready)
    shell_with_a_child = ["sh", "-c", '"$0" -c "$1"; :', sys.executable, WAITS_TO_BE_STOPPED]
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader:
        with open(write_end, "wb") as writer, pytest.raises(KeyboardInterrupt):
            Log(tmp_path / "log").run(*shell_with_a_child, stdout=writer)
        assert reader.read() == b"stopped\n"
