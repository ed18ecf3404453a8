"""Installs conda-forge packages into the cache. It needs neither conda nor root."""

from __future__ import annotations

import asyncio
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError

from ci import FactoryError
from ci.host.cache import Cache
from ci.host.log import Log
from ci.processors import X86_64, Processor

# The installer has the last py-rattler that runs on Python 3.9. It lacks these two names, and
# cannot install for another path.
_BuildString: Any = getattr(rattler, "BuildString", str)
_Subdir: Any = getattr(rattler, "Subdir", None) or rattler.Platform


@dataclass(frozen=True)
class System:
    """What an environment has to run on."""

    processor: Processor
    glibc: str
    linux: str


OLDEST = System(X86_64, "2.17", "3.10")  # What runs on it runs in every image.


def environment(
    cache: Cache,
    log: Log,
    name: str,
    *specs: str,
    mounted_at: str | None = None,
    without: str | None = None,
    system: System = OLDEST,
) -> Path:
    """Returns a folder that holds `specs`, less the files that match the pattern `without`.

    Paths in its files lead to `mounted_at`, if that is given.
    """

    def fill(folder: Path) -> None:
        log.progress(f"installing {name} from conda-forge")
        try:
            asyncio.run(_install(cache.root / "conda", log, specs, folder, mounted_at, system))
        except (GatewayError, InstallerError, SolverError) as error:
            raise FactoryError(f"cannot install {' '.join(specs)}: {error}") from None
        for path in folder.glob(without) if without else []:
            path.unlink()

    return cache.entry(system.processor.qualify(name), (specs, mounted_at, without), fill)


async def _install(
    downloads: Path,
    log: Log,
    specs: tuple[str, ...],
    folder: Path,
    mounted_at: str | None,
    system: System,
) -> None:
    virtual_packages = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), _BuildString("0")
        )
        for name, version in {
            "__glibc": system.glibc,
            "__linux": system.linux,
            "__unix": "0",
        }.items()
    ]
    platform = _Subdir(system.processor.conda)
    records = await rattler.solve(
        [os.environ.get("FUSEDOPT_CONDA_CHANNEL") or "conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "repodata"),
        platforms=[platform, "noarch"],
        virtual_packages=virtual_packages,
    )
    log.write("\n".join(sorted(record.file_name for record in records)))
    relocation: Any = {"alternative_target_prefix": mounted_at} if mounted_at else {}
    await rattler.install(
        records,
        folder,
        cache_dir=downloads / "packages",
        platform=platform,
        execute_link_scripts=False,
        show_progress=sys.stderr.isatty(),
        **relocation,
    )
