"""The wheels that a release consists of. wheels.json is generated from matrix.yaml."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from .device_code import DeviceCode


@dataclass(frozen=True)
class Wheel:
    name: str
    cuda: str
    code: DeviceCode
    driver: str  # The oldest that its toolkit accepts.
    pythons: tuple[str, ...]
    glibc: str
    torch: str = ""  # The release that a pair wheel is linked against.
    cxx11_abi: bool | None = None
    default: bool = False  # Whether a plain `pip install` of that torch has this CUDA.


@dataclass(frozen=True)
class Catalog:
    base: Wheel
    pairs: tuple[Wheel, ...]


def read_catalog() -> Catalog:
    data = json.loads(Path(__file__).with_name("wheels.json").read_text(encoding="utf-8"))
    wheels = []
    for row in (data["base"], *data["pairs"]):
        toolkit = data["toolkits"][row["cuda"]]
        wheels.append(
            Wheel(
                name=row["name"],
                cuda=row["cuda"],
                code=DeviceCode(row["cuda"], tuple(toolkit["archs"]), tuple(toolkit["ptx"])),
                driver=toolkit["driver"],
                pythons=tuple(row["pythons"]),
                glibc=row["glibc"],
                torch=row.get("torch", ""),
                cxx11_abi=row.get("cxx11_abi"),
                default=row.get("default", False),
            )
        )
    return Catalog(wheels[0], tuple(wheels[1:]))
