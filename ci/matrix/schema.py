"""The shape of matrix.yaml and the rules that its values must keep."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from packaging.version import Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from ci import FactoryError
from ci.matrix import nvcc
from ci.matrix.document import Document, Place

T = TypeVar("T")


def _release(kind: str, oldest: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(r"[1-9][0-9]*\.(0|[1-9][0-9]*)", text):
            raise ValueError(f"'{text}' is no {kind} version; write major.minor, as in {oldest}")
        if Version(text) < Version(oldest):
            raise ValueError(f"{kind} {text} is too old; use {oldest} or later")
        return text

    return check


def _driver(text: str) -> str:
    if not re.fullmatch(r"[0-9]{3,}(\.[0-9]+){0,2}", text):
        raise ValueError(f"'{text}' is no driver version; write it as in 525.60.13")
    return text


def _arch(text: object) -> int:
    match = re.fullmatch(r"(?:sm_?|compute_?)?([0-9]{1,2})\.?([0-9])", str(text).lower())
    if not match:
        raise ValueError(f"'{text}' is no GPU arch; write it as sm_86, compute_86 or 8.6")
    return int(match[1] + match[2])


def _distinct(values: list[T]) -> list[T]:
    for value in values:
        if values.count(value) > 1:
            raise ValueError(f"{value} is listed twice; remove one")
    return values


Cuda = Annotated[str, AfterValidator(_release("CUDA", nvcc.OLDEST_TOOLKIT))]
Torch = Annotated[str, AfterValidator(_release("torch", "2.1"))]
Python = Annotated[str, AfterValidator(_release("Python", "3.10"))]
Pythons = Annotated[list[Python], Field(min_length=1), AfterValidator(_distinct)]
Archs = Annotated[list[Annotated[int, BeforeValidator(_arch)]], AfterValidator(_distinct)]
Glibc = Literal["2.17", "2.28"]
CxxStandard = Literal["17", "20"]


class Row(BaseModel, extra="forbid", frozen=True):
    pass


class ToolkitRow(Row, frozen=True):
    source: Literal["conda-forge", "debian"]
    gcc: Annotated[str, AfterValidator(_release("gcc", "11.1"))]
    driver: Annotated[str, AfterValidator(_driver)]
    archs: Annotated[Archs, Field(min_length=1)]
    ptx: Archs


class BaseRow(Row, frozen=True):
    cuda: Cuda
    glibc: Glibc


class TorchRow(Row, frozen=True):
    default_cuda: Cuda
    cxx11_abi: bool
    cxx: CxxStandard
    glibc: Glibc
    pythons: Pythons


class PairRow(Row, frozen=True):
    torch: Torch
    cuda: Cuda
    smoke: bool = False
    cxx11_abi: bool | None = None
    cxx: CxxStandard | None = None
    glibc: Glibc | None = None
    pythons: Pythons | None = None


class MatrixFile(Row, frozen=True):
    toolkits: dict[Cuda, ToolkitRow]
    base: BaseRow
    torch: dict[Torch, TorchRow]
    pairs: Annotated[list[PairRow], Field(min_length=1)]


_SECTIONS: dict[str | int, type[Row]] = {
    "toolkits": ToolkitRow,
    "base": BaseRow,
    "torch": TorchRow,
    "pairs": PairRow,
}


def parse(document: Document) -> MatrixFile:
    """Returns the validated file, or raises one error that lists everything wrong with it."""
    try:
        file = MatrixFile.model_validate(document.data)
    except ValidationError as error:
        problems = [_explain(detail) for detail in error.errors()]
    else:
        problems = [*_toolkit_problems(file), *_reference_problems(file)]
        if not problems:
            return file
    raise FactoryError("\n".join(document.complaint(*problem) for problem in problems))


def suggest(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(choices)}"


def _explain(detail: Mapping[str, Any]) -> tuple[Place, str]:
    place = tuple(key for key in detail["loc"] if key != "[key]")
    match detail["type"]:
        case "extra_forbidden":
            row = _SECTIONS[place[0]] if len(place) > 1 else MatrixFile
            return place, f"unknown key; {suggest(place[-1], list(row.model_fields))}"
        case "missing":
            return place, "this key is missing; add it"
        case "value_error":
            return place, str(detail["ctx"]["error"])
        case "model_type" | "dict_type":
            return place, "write `key: value` entries here"
        case "list_type":
            return place, "write a list here, as in [a, b]"
        case "too_short":
            return place, "the list is empty; add an entry"
        case _:
            return place, f"{detail['msg']}, not {detail['input']!r}"


def _toolkit_problems(file: MatrixFile) -> Iterator[tuple[Place, str]]:
    for cuda, row in file.toolkits.items():
        place = ("toolkits", cuda)
        supported = nvcc.archs(cuda)
        for key, archs in (("archs", row.archs), ("ptx", row.ptx)):
            for position, arch in enumerate(archs):
                if arch not in supported:
                    known = ", ".join(map(str, sorted(supported)))
                    message = f"CUDA {cuda} lacks sm_{arch}; remove it, or use one of {known}"
                    yield (*place, key, position), message
        newest = nvcc.newest_gcc(cuda)
        if Version(row.gcc).major > newest:
            yield (*place, "gcc"), f"nvcc {cuda} refuses gcc {row.gcc}; use gcc {newest} or older"
        if (row.source == "debian") != (cuda == "11.8"):
            yield (*place, "source"), "use debian for CUDA 11.8 and conda-forge for later ones"


def _reference_problems(file: MatrixFile) -> Iterator[tuple[Place, str]]:
    def absent(section: str, version: str) -> str:
        known = ", ".join(getattr(file, section))
        return f"{version} is not under `{section}`; add it there, or use one of {known}"

    if file.base.cuda not in file.toolkits:
        yield ("base", "cuda"), absent("toolkits", file.base.cuda)

    seen: set[tuple[str, str]] = set()
    oldest_glibc = file.base.glibc
    for position, pair in enumerate(file.pairs):
        place = ("pairs", position)
        if (pair.torch, pair.cuda) in seen:
            yield place, f"torch {pair.torch} with CUDA {pair.cuda} is listed twice; remove one"
        seen.add((pair.torch, pair.cuda))
        if pair.cuda not in file.toolkits:
            yield (*place, "cuda"), absent("toolkits", pair.cuda)
        if pair.torch not in file.torch:
            yield (*place, "torch"), absent("torch", pair.torch)
            continue
        glibc = pair.glibc or file.torch[pair.torch].glibc
        oldest_glibc = min(oldest_glibc, glibc, key=Version)
        offered = file.torch[pair.torch].pythons
        for python in pair.pythons or []:
            if python not in offered:
                message = f"torch {pair.torch} lacks Python {python}; use {', '.join(offered)}"
                yield (*place, "pythons"), message

    if oldest_glibc != file.base.glibc:
        message = f"pairs for glibc {oldest_glibc} need this wheel too; use {oldest_glibc}"
        yield ("base", "glibc"), message

    for torch, release in file.torch.items():
        if (torch, release.default_cuda) not in seen:
            row = f'- {{torch: "{torch}", cuda: "{release.default_cuda}"}}'
            yield ("torch", torch), f"no pair has its default CUDA; add `{row}` under `pairs`"
