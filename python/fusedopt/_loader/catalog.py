"""The wheels that a release consists of. wheels.json is generated from matrix.yaml."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .device_code import DeviceCode
from .records import DAMAGE, Record, describe_damage

_FILE = Path(__file__).with_name("wheels.json")


@dataclass(frozen=True)
class Wheel:
    name: str
    processor: str
    code: DeviceCode
    driver: str  # The oldest that its toolkit accepts.
    pythons: tuple[str, ...]
    glibc: str
    # The rest describes the torch build that a pair is for.
    torch: str = ""
    cuda: str = ""
    cxx11_abi: bool | None = None
    default: bool = False  # Whether a plain `pip install` of that release gives it.


@dataclass(frozen=True)
class Catalog:
    bases: tuple[Wheel, ...] = ()  # `fusedopt` itself, for each processor.
    pairs: tuple[Wheel, ...] = ()
    links: str | None = None  # The page that the wheels are published on, if they are.
    defect: str | None = None  # Why the file could not be read.


def read_catalog(path: Path = _FILE) -> Catalog:
    """Only advice needs the catalog, so a damaged one must not stop a step."""
    try:
        data = Record.read(path)
        toolkits = {row["label"]: Record(row) for row in data.fields["toolkits"]}
        wheels = [_wheel(Record(row), toolkits[row["toolkit"]]) for row in data.fields["wheels"]]
        links = data.optional_text("links")
    except DAMAGE as error:
        return Catalog(defect=describe_damage(path, error))
    bases = tuple(wheel for wheel in wheels if not wheel.torch)
    return Catalog(bases, tuple(wheel for wheel in wheels if wheel.torch), links)


def _wheel(row: Record, toolkit: Record) -> Wheel:
    pair: dict[str, Any] = {}
    if "torch" in row.fields:
        pair = {key: row.version(key) for key in ("torch", "cuda")}
        pair |= {key: bool(row.fields[key]) for key in ("cxx11_abi", "default")}
    return Wheel(
        name=row.text("name"),
        processor=toolkit.text("processor"),
        code=DeviceCode(toolkit.version("cuda"), toolkit.texts("archs"), toolkit.texts("ptx")),
        driver=toolkit.text("driver"),
        pythons=row.texts("pythons"),
        glibc=row.version("glibc"),
        **pair,
    )
