"""The rules that hold between the rows of matrix.yaml, and between a row and its nvcc."""

from collections.abc import Iterator, Sequence

from packaging.version import Version

from ci.matrix import nvcc
from ci.matrix.document import Place, Problem
from ci.matrix.schema import MatrixFile, PairRow, ToolkitRow

Problems = Iterator[Problem]


def problems(file: MatrixFile) -> Problems:
    for cuda, row in file.toolkits.items():
        yield from _toolkit(cuda, row)
    yield from _toolkit_in_use(file, ("base", "cuda"), file.base.cuda, file.base.aarch64)

    seen: set[tuple[str, str]] = set()
    for position, pair in enumerate(file.pairs):
        place = ("pairs", position)
        if (pair.torch, pair.cuda) in seen:
            yield place, f"torch {pair.torch} with CUDA {pair.cuda} is listed twice; remove one"
        seen.add((pair.torch, pair.cuda))
        yield from _pair(file, place, pair)

    glibcs = [
        pair.glibc or file.torch[pair.torch].glibc
        for pair in file.pairs
        if pair.torch in file.torch
    ]
    if (oldest := min([file.base.glibc, *glibcs], key=Version)) != file.base.glibc:
        yield ("base", "glibc"), f"pairs for glibc {oldest} need this wheel too; use {oldest}"

    for torch, release in file.torch.items():
        if (torch, release.default_cuda) not in seen:
            entry = f'- {{torch: "{torch}", cuda: "{release.default_cuda}"}}'
            yield ("torch", torch), f"no pair has its default CUDA; add `{entry}` under `pairs`"


def _toolkit(cuda: str, row: ToolkitRow) -> Problems:
    place = ("toolkits", cuda)
    yield from _archs((*place, "archs"), cuda, row.archs)
    yield from _archs((*place, "ptx"), cuda, row.ptx)
    yield from _gcc((*place, "gcc"), cuda, row.gcc)
    if (row.source == "debian") != (cuda == "11.8"):
        yield (*place, "source"), "use debian for CUDA 11.8 and conda-forge for later ones"
    if Version(row.driver).major not in (branches := nvcc.driver_branches(cuda)):
        message = f"{row.driver} is no driver of CUDA {Version(cuda).major}"
        yield (*place, "driver"), f"{message}; use one from {branches[0]} to {branches[-1]}"
    if row.aarch64:
        if row.source == "debian":
            yield (*place, "aarch64"), "Debian's toolkit cannot cross-compile; remove this"
        yield from _archs((*place, "aarch64", "archs"), cuda, row.aarch64.archs)
        yield from _gcc((*place, "aarch64", "gcc"), cuda, row.aarch64.gcc)


def _archs(place: Place, cuda: str, archs: Sequence[int]) -> Problems:
    supported = nvcc.archs(cuda)
    known = ", ".join(map(str, sorted(supported)))
    for position, arch in enumerate(archs):
        if arch not in supported:
            yield (
                (*place, position),
                f"CUDA {cuda} lacks sm_{arch}; remove it, or use one of {known}",
            )


def _gcc(place: Place, cuda: str, gcc: str) -> Problems:
    if Version(gcc).major > (newest := nvcc.newest_gcc(cuda)):
        yield place, f"nvcc {cuda} refuses gcc {gcc}; use gcc {newest} or older"


def _pair(file: MatrixFile, place: Place, pair: PairRow) -> Problems:
    toolkit = file.toolkit_of(pair, aarch64=pair.aarch64)
    key = "toolkit" if pair.toolkit else "cuda"
    yield from _toolkit_in_use(file, (*place, key), toolkit, pair.aarch64)
    if Version(toolkit).major > Version(pair.cuda).major:
        yield (
            (*place, key),
            f"CUDA {toolkit} needs a newer driver than this torch; use an older one",
        )
    if pair.aarch64 and not file.base.aarch64:
        yield (*place, "aarch64"), "a pair needs `fusedopt` too; add `aarch64: true` to `base`"
    if pair.torch not in file.torch:
        yield (*place, "torch"), _absent(file, "torch", pair.torch)
        return
    offered = file.torch[pair.torch].pythons
    for python in pair.pythons or []:
        if python not in offered:
            message = f"torch {pair.torch} lacks Python {python}; use {', '.join(offered)}"
            yield (*place, "pythons"), message


def _toolkit_in_use(file: MatrixFile, place: Place, cuda: str, for_aarch64: bool) -> Problems:
    if cuda not in file.toolkits:
        yield place, _absent(file, "toolkits", cuda)
    elif for_aarch64 and not file.toolkits[cuda].aarch64:
        yield place, f"the toolkit {cuda} has no `aarch64` entry; add one with its gcc and archs"


def _absent(file: MatrixFile, section: str, version: str) -> str:
    known = ", ".join(getattr(file, section))
    return f"{version} is not under `{section}`; add it there, or use one of {known}"
