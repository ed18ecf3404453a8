"""The installed backends, as their metadata files describe them."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .device_code import DeviceCode
from .machine import major_minor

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
        folders += sorted(Path(entry).glob("fusedopt_*"))
    return read_backends(folders)


def read_backends(packages: Iterable[Path]) -> list[Backend]:
    """Reads these package folders. Of two with one name the first counts, as it does on import."""
    backends: dict[tuple[str, str], Backend] = {}
    for package in packages:
        for metadata in sorted(package.glob(f"*{_METADATA_SUFFIX}")):
            backends.setdefault((package.name, metadata.name), _read_backend(metadata))
    return list(backends.values())


def _read_backend(metadata: Path) -> Backend:
    try:
        return _parse(metadata)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        package, binding = metadata.parent.name, metadata.name.removesuffix(_METADATA_SUFFIX)
        name = f"{package}_{binding}".removeprefix("fusedopt_").replace("_", "-")
        defect = f"{metadata} cannot be read ({type(error).__name__}: {error})"
        return Backend(name, binding, f"{package}._{binding}", defect=defect)


def _parse(metadata: Path) -> Backend:
    fields = json.loads(metadata.read_text(encoding="utf-8"))
    if fields["format"] != _FORMAT:
        raise ValueError(f"format {fields['format']} belongs to another fusedopt release")
    # A malformed version has to fail here, where it costs one backend and not the whole choice.
    if fields["cuda"] is not None:
        major_minor(fields["cuda"])
    if fields["binding"] == "linked":
        major_minor(fields["torch"])
    stem = fields["module"].rpartition(".")[2]
    native_files = sorted(metadata.parent.glob(f"{stem}.*so"))
    return Backend(
        name=fields["name"],
        binding=fields["binding"],
        module=fields["module"],
        version=fields["version"],
        code=DeviceCode(fields["cuda"], tuple(fields["archs"]), tuple(fields["ptx"])),
        compiler=fields["compiler"],
        torch=fields["torch"],
        cxx11_abi=fields["cxx11_abi"],
        extension_suffixes=tuple(file.name.removeprefix(stem) for file in native_files),
    )
