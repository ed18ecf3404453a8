"""How much more memory this process may take."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")


class _Layout(NamedTuple):
    """What a version of cgroups calls things. Usage and cache include the groups below."""

    controller: str
    limits: tuple[str, ...]
    usage: str
    cache: str


_LAYOUTS = {
    "cgroup": _Layout(
        "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_(?:in)?active_file"
    ),
    # Above memory.high a process is throttled until it frees memory, which pinned state never does.
    "cgroup2": _Layout("", ("memory.max", "memory.high"), "memory.current", "(?:in)?active_file"),
}


def available_bytes() -> int:
    """A job or a container is killed at the tightest limit above it, whatever the host has left."""
    free = int(re.findall(r"MemAvailable:\s*(\d+) kB", _read(_ROOT / "proc/meminfo"))[0]) * 1024
    rooms = (room for folder, layout in _groups() for room in _rooms(folder, layout))
    return max(0, min([free, *rooms]))


def _groups() -> Iterator[tuple[Path, _Layout]]:
    """The folders of this process's cgroups and of their ancestors, as far as they are mounted."""
    own = {
        controller: PurePosixPath(path)
        for names, path in re.findall(r"^\d+:(.*?):(.*)", _read(_ROOT / "proc/self/cgroup"), re.M)
        for controller in names.split(",")
    }
    mounts = _read(_ROOT / "proc/self/mountinfo")
    for top, point, kind in re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) ", mounts, re.M):
        layout, top = _LAYOUTS[kind], _unescaped(top)
        path = own.get(layout.controller)
        # A container's mount starts at its own group. Other controllers' mounts lack the files.
        if path and path.is_relative_to(top) and ".." not in path.relative_to(top).parts:
            inner = path.relative_to(top)
            for group in (inner, *inner.parents):
                yield _ROOT / _unescaped(point).lstrip("/") / group, layout


def _rooms(folder: Path, layout: _Layout) -> Iterator[int]:
    for name in layout.limits:
        if (limit := _read(folder / name)).isdecimal():
            cache = re.findall(rf"^{layout.cache} (\d+)", _read(folder / "memory.stat"), re.M)
            yield int(limit) - int(_read(folder / layout.usage) or 0) + sum(map(int, cache))


def _read(path: Path) -> str:
    """A group lacks the files of a controller that is off for it, and a sandbox may hide any."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
