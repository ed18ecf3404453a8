"""The shape of matrix.yaml, and what each value may be."""

import difflib
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from packaging.version import Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from ci.matrix import nvcc
from ci.matrix.document import Document, Problem

T = TypeVar("T")


def _release(kind: str, oldest: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(r"[1-9][0-9]{0,2}\.(0|[1-9][0-9]{0,2})", text):
            raise ValueError(f"'{text}' is no {kind} version; write major.minor, as in {oldest}")
        if Version(text) < Version(oldest):
            raise ValueError(f"{kind} {text} is too old; use {oldest} or later")
        return text

    return check


def _driver(text: str) -> str:
    if not re.fullmatch(r"[0-9]{3,4}(\.[0-9]{1,4}){0,2}", text):
        raise ValueError(f"'{text}' is no driver version; write it as in 525.60.13")
    return text


def _arch(value: object) -> int:
    text = value if isinstance(value, str) else reprlib.repr(value)
    match = re.fullmatch(r"(?:sm_?|compute_?)?([0-9]{1,2})\.?([0-9])", text.lower())
    if not match:
        raise ValueError(f"'{text}' is no GPU arch; write it as sm_86, compute_86 or 8.6")
    return int(match[1] + match[2])


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _url(text: str) -> str:
    # It goes into commands that users paste, so a shell must find nothing in it.
    if not re.fullmatch(r"https?://[\w.:-]+(/[\w.%~+-]*)*", text, re.ASCII):
        raise ValueError(f"'{text}' is no plain URL; write it as in https://example.org/fusedopt")
    return text.rstrip("/")


def _distinct(values: list[T]) -> list[T]:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{value} is listed twice; remove one")
    return values


Cuda = Annotated[str, AfterValidator(_release("CUDA", nvcc.OLDEST_TOOLKIT))]
TorchCuda = Annotated[str, AfterValidator(_release("CUDA", "11.6"))]
Gcc = Annotated[str, AfterValidator(_release("gcc", "11.1"))]
Torch = Annotated[str, AfterValidator(_release("torch", "1.13"))]
Python = Annotated[str, AfterValidator(_release("Python", "3.9"))]
Pythons = Annotated[list[Python], Field(min_length=1), AfterValidator(_distinct)]
Archs = Annotated[list[Annotated[int, BeforeValidator(_arch)]], AfterValidator(_distinct)]
Glibc = Literal["2.17", "2.28"]
CxxStandard = Literal["17", "20"]
Url = Annotated[str, AfterValidator(_url)]


class Row(BaseModel, extra="forbid", frozen=True):
    pass


class CrossRow(Row, frozen=True):
    gcc: Gcc
    archs: Annotated[Archs, Field(min_length=1)]


class ToolkitRow(Row, frozen=True):
    source: Annotated[Literal["conda-forge", "debian"], BeforeValidator(_lower_case)]
    gcc: Gcc
    driver: Annotated[str, AfterValidator(_driver)]
    archs: Annotated[Archs, Field(min_length=1)]
    ptx: Archs
    aarch64: CrossRow | None = None


class BaseRow(Row, frozen=True):
    cuda: Cuda
    glibc: Glibc
    aarch64: bool = False


class TorchRow(Row, frozen=True):
    default_cuda: TorchCuda
    cxx11_abi: bool
    cxx: CxxStandard | None = None
    glibc: Glibc
    pythons: Pythons


class PairRow(Row, frozen=True):
    torch: Torch
    cuda: TorchCuda
    toolkit: Cuda | None = None
    aarch64: bool = False
    smoke: bool = False
    cxx11_abi: bool | None = None
    cxx: CxxStandard | None = None
    glibc: Glibc | None = None
    pythons: Pythons | None = None


class Home(Row, frozen=True):
    repository: Url
    site: Url


class MatrixFile(Row, frozen=True):
    home: Home | None = None
    toolkits: dict[Cuda, ToolkitRow]
    base: BaseRow
    torch: dict[Torch, TorchRow]
    pairs: Annotated[list[PairRow], Field(min_length=1)]

    def toolkit_of(self, pair: PairRow, *, aarch64: bool = False) -> str:
        """One that has no entry for aarch64 leaves that processor to the base's toolkit, provided
        that both run on the same drivers."""
        own, base = pair.toolkit or pair.cuda, self.base.cuda
        lacks_aarch64 = own in self.toolkits and not self.toolkits[own].aarch64
        same_drivers = Version(own).major == Version(base).major
        return base if aarch64 and lacks_aarch64 and same_drivers else own


# By a row's section, and its depth there
_ROWS: dict[tuple[str | int, int], type[Row]] = {
    ("home", 1): Home,
    ("toolkits", 2): ToolkitRow,
    ("toolkits", 3): CrossRow,
    ("base", 1): BaseRow,
    ("torch", 2): TorchRow,
    ("pairs", 2): PairRow,
}


def parse(document: Document) -> MatrixFile:
    """Returns the file, or raises one error that lists every value that is wrong."""
    try:
        return MatrixFile.model_validate(document.data)
    except ValidationError as error:
        raise document.error(map(_explain, error.errors())) from None


def suggest(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(choices)}"


def _explain(detail: Mapping[str, Any]) -> Problem:
    place = tuple(key for key in detail["loc"] if key != "[key]")
    match detail["type"]:
        case "extra_forbidden":
            row = _ROWS.get((place[0], len(place) - 1), MatrixFile)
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
            return place, f"{detail['msg']}, not {reprlib.repr(detail['input'])}"
