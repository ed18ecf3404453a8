"""Installs conda-forge packages into the cache. It needs neither conda nor root."""

import asyncio
import os
from pathlib import Path

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError

from ci import FactoryError
from ci.host.cache import Cache
from ci.host.log import Log

# Solving for the oldest system that the wheels support makes every environment run in every image.
_SYSTEM = {"__glibc": "2.17", "__linux": "3.10", "__unix": "0"}


def environment(
    cache: Cache,
    log: Log,
    name: str,
    *specs: str,
    mounted_at: str | None = None,
    without: str | None = None,
) -> Path:
    """Returns a folder that holds `specs`, less the files that match the pattern `without`.

    Paths in its files lead to `mounted_at`, if that is given.
    """

    def fill(folder: Path) -> None:
        log.progress(f"installing {name} from conda-forge")
        try:
            asyncio.run(_install(cache.root / "conda", log, specs, folder, mounted_at))
        except (GatewayError, InstallerError, SolverError) as error:
            raise FactoryError(f"cannot install {' '.join(specs)}: {error}") from None
        for path in folder.glob(without) if without else []:
            path.unlink()

    return cache.entry(name, (specs, mounted_at, without), fill)


async def _install(
    downloads: Path, log: Log, specs: tuple[str, ...], folder: Path, mounted_at: str | None
) -> None:
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in _SYSTEM.items()
    ]
    records = await rattler.solve(
        [os.environ.get("FUSEDOPT_CONDA_CHANNEL") or "conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "repodata"),
        platforms=["linux-64", "noarch"],
        virtual_packages=system,
    )
    log.write("\n".join(sorted(record.file_name for record in records)))
    await rattler.install(
        records,
        folder,
        cache_dir=downloads / "packages",
        alternative_target_prefix=mounted_at,
        execute_link_scripts=False,
        show_progress=False,
    )
