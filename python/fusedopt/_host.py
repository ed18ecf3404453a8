"""How much more memory this process may take."""

import re
from pathlib import Path

_CGROUP_FILES = [
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
]


def available_bytes() -> int:
    meminfo = Path("/proc/meminfo").read_text()
    free = int(re.findall(r"MemAvailable:\s*(\d+) kB", meminfo)[0]) * 1024
    # A container is killed at its own limit, whatever the host has left.
    for names in _CGROUP_FILES:
        try:
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            stat = Path("/sys/fs/cgroup", names[0]).with_name("memory.stat").read_text()
        except (OSError, ValueError):
            continue
        cache = re.findall(r"^(?:in)?active_file (\d+)", stat, re.MULTILINE)
        free = min(free, limit - used + sum(map(int, cache)))
    return free
