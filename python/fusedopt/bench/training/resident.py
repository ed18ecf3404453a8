"""The host memory of this process, as Linux counts it. Pinned memory is part of it."""

from __future__ import annotations

import re
from pathlib import Path

_RESET_PEAK = "5"  # See proc_pid_clear_refs(5).


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def peak_bytes() -> int:
    return _status_bytes("VmHWM")


def reset_peak() -> bool:
    """False where the system cannot, as in some sandboxes. The peak then says nothing."""
    try:
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    except OSError:
        return False
    return True


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_bytes()
    return 1024 * int(re.findall(rb"%b:\s*(\d+) kB" % field.encode(), status)[0])
