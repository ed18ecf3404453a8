"""Puts the libraries that the installer needs into the cache, and not into the user's Python."""

from __future__ import annotations

import platform
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from ci import FactoryError
from ci.host.log import Log

# The last releases for Python 3.9. Their wheels suit every later Python too.
_LIBRARIES = {"py-rattler": "0.25.0", "filelock": "3.19.1"}


def libraries(cache: Path, log: Log) -> Path:
    """Returns a folder for sys.path."""
    folder = cache / "-".join(["installer", *_LIBRARIES.values(), platform.machine()])
    if folder.exists():
        return folder
    log.progress("fetching a client for conda-forge")
    pins = [f"{name}=={version}" for name, version in _LIBRARIES.items()]
    with TemporaryDirectory(dir=cache) as scratch:
        target = Path(scratch, "libraries")
        install = _pip_install(Path(scratch), log)
        log.run(*install, "--no-deps", "--only-binary=:all:", f"--target={target}", *pins)
        try:
            target.rename(folder)
        except OSError:
            if not folder.exists():  # If it does, another run was faster.
                raise
    return folder


def _pip_install(scratch: Path, log: Log) -> list[str | Path]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--no-user"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", f"--python={sys.executable}"]
    if not find_spec("ensurepip"):
        raise FactoryError(f"{sys.executable} has neither pip nor ensurepip; put uv on the PATH")
    log.run(sys.executable, "-m", "venv", scratch / "venv")
    return [scratch / "venv/bin/python", "-m", "pip", "install", "--no-user"]
