"""What Linux says about the processor."""

import platform
import re
from pathlib import Path


def cpu_name() -> str:
    return _field("model name") or platform.machine()


def cpu_instruction_set() -> str:
    flags = _field("flags").split()
    return "avx512" if "avx512f" in flags else "avx2" if "avx2" in flags else "baseline"


def _field(name: str) -> str:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""
    match = re.search(rf"^{name}\s*: (.*)$", text, re.MULTILINE)
    return match[1].strip() if match else ""
