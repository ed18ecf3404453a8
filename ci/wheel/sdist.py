"""Builds the source distribution, from the same files as the `fusedopt` wheel."""

import os
import platform
import sys
from pathlib import Path

from ci.files import put
from ci.host import toolchains
from ci.host.cache import Cache
from ci.host.log import Log
from ci.matrix import PROJECT
from ci.wheel.project import SOURCE_DATE_EPOCH
from ci.wheel.sources import Sources


def filename(version: str) -> str:
    return f"{PROJECT}-{version}.tar.gz"


def build(cache: Cache, log: Log, sources: Sources, wheelhouse: Path) -> Path:
    tools = toolchains.python_tools(cache, log, platform.python_version())
    env = {**os.environ, "PYTHONPATH": str(tools), "SOURCE_DATE_EPOCH": SOURCE_DATE_EPOCH}
    hook = "from scikit_build_core.build import build_sdist; build_sdist('../dist')"
    name = filename(sources.version)
    with cache.scratch() as scratch:
        sources.write(scratch / "project")
        log.run(sys.executable, "-c", hook, env=env, cwd=scratch / "project")
        put(wheelhouse / name, scratch / "dist" / name)
    return wheelhouse / name
