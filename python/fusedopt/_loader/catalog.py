"""The wheels that a release consists of. wheels.json is generated from matrix.yaml."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .device_code import DeviceCode
from .machine import Machine, major_minor
from .records import read_record

_FILE = Path(__file__).with_name("wheels.json")
# Wheels have the CUDA runtime for PCs and Arm servers. Before this, Tegra needed JetPack's own.
_FIRST_CUDA_FOR_TEGRA = (13, 0)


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

    def serves_gpus(self, machine: Machine) -> bool:
        before_tegra = major_minor(self.code.cuda or "0.0") < _FIRST_CUDA_FOR_TEGRA
        if before_tegra and any(gpu.is_tegra for gpu in machine.gpus):
            return False
        return machine.processor == self.processor and self.code.obstacle(machine) is None


@dataclass(frozen=True)
class Catalog:
    bases: tuple[Wheel, ...] = ()  # `fusedopt` itself, for each processor.
    pairs: tuple[Wheel, ...] = ()
    links: str | None = None  # The page that the wheels are published on, if they are.
    defect: str | None = None  # Why the file could not be read.


def read_catalog(path: Path = _FILE) -> Catalog:
    """Only advice needs the catalog, so a damaged one must not stop a step."""
    return read_record(path, _parse, lambda defect: Catalog(defect=defect))


def _parse(record: Any) -> Catalog:
    toolkits = {row["label"]: row for row in record["toolkits"]}
    wheels = [_wheel(row, toolkits[row["toolkit"]]) for row in record["wheels"]]
    bases = tuple(wheel for wheel in wheels if not wheel.torch)
    return Catalog(bases, tuple(wheel for wheel in wheels if wheel.torch), record["links"])


def _wheel(row: Any, toolkit: Any) -> Wheel:
    of_a_pair = ("torch", "cuda", "cxx11_abi", "default") if "torch" in row else ()
    return Wheel(
        name=row["name"],
        processor=toolkit["processor"],
        code=DeviceCode(toolkit["cuda"], tuple(toolkit["archs"]), tuple(toolkit["ptx"])),
        driver=toolkit["driver"],
        pythons=tuple(row["pythons"]),
        glibc=row["glibc"],
        **{key: row[key] for key in of_a_pair},
    )
