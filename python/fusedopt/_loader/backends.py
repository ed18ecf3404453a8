"""The installed backends, as their metadata files describe them."""

from __future__ import annotations

import fnmatch
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from .device_code import DeviceCode
from .records import read_record

_FORMAT = 1
_METADATA_SUFFIX = ".backend.json"


@dataclass(frozen=True)
class Backend:
    name: str
    binding: str
    module: str
    version: str = ""
    code: DeviceCode = field(default_factory=lambda: DeviceCode(cuda=None))
    compiler: str | None = None
    torch: str | None = None
    cxx11_abi: bool | None = None
    extension_suffixes: tuple[str, ...] = ()  # Of the native files beside the metadata.
    defect: str | None = None  # Why the metadata could not be read.

    @property
    def linked(self) -> bool:
        return self.binding == "linked"

    @property
    def distribution(self) -> str:
        return self.module.partition(".")[0].replace("_", "-")


def find_backends() -> list[Backend]:
    """Lists the backends of fusedopt and of every pair wheel, importing none of them."""
    import fusedopt

    folders = [Path(folder) for folder in fusedopt.__path__]
    for entry in sys.path:
        if isinstance(entry, str):  # import ignores the others too.
            folders += _matching(Path(entry), "fusedopt_*")
    return read_backends(folders)


def read_backends(packages: Iterable[Path]) -> list[Backend]:
    """Reads these package folders. Of two with one name the first counts, as it does on import."""
    backends: dict[tuple[str, str], Backend] = {}
    for package in packages:
        for metadata in _matching(package, f"*{_METADATA_SUFFIX}"):
            backend = read_record(metadata, partial(_parse, package), partial(_damaged, metadata))
            backends.setdefault((package.name, metadata.name), backend)
    return list(backends.values())


def _parse(package: Path, record: Any) -> Backend:
    if record["format"] != _FORMAT:
        raise ValueError(f"format {record['format']} belongs to another fusedopt release")
    stem = f"_{record['binding']}"
    native_files = _matching(package, f"{stem}.*so")
    copied = ("name", "binding", "module", "version", "compiler", "torch", "cxx11_abi")
    return Backend(
        **{key: record[key] for key in copied},
        code=DeviceCode(record["cuda"], tuple(record["archs"]), tuple(record["ptx"])),
        extension_suffixes=tuple(file.name.removeprefix(stem) for file in native_files),
    )


def _damaged(metadata: Path, defect: str) -> Backend:
    package, binding = metadata.parent.name, metadata.name.removesuffix(_METADATA_SUFFIX)
    name = f"{package}_{binding}".removeprefix("fusedopt_").replace("_", "-")
    return Backend(name, binding, f"{package}._{binding}", defect=defect)


def _matching(folder: Path, pattern: str) -> list[Path]:
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):  # Nothing can be imported from there either.
        return []
    return [folder / name for name in sorted(fnmatch.filter(names, pattern))]
