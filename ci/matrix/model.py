"""matrix.yaml resolved into the distributions and wheels that it calls for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from packaging.utils import canonicalize_name
from packaging.version import Version

from ci import FactoryError
from ci.matrix import schema
from ci.matrix.document import Document

PROJECT = "fusedopt"

T = TypeVar("T")


@dataclass(frozen=True)
class Toolkit:
    cuda: str
    source: str
    gcc: str
    driver: str
    archs: tuple[int, ...]
    ptx: tuple[int, ...]

    @property
    def label(self) -> str:
        return f"cu{_undotted(self.cuda)}"

    @property
    def arch_names(self) -> list[str]:
        return [f"sm_{arch}" for arch in self.archs]

    @property
    def ptx_names(self) -> list[str]:
        return [f"compute_{arch}" for arch in self.ptx]


@dataclass(frozen=True)
class Torch:
    """The torch build that a pair's linked backend is for."""

    minor: str
    cxx11_abi: bool
    cxx: str
    is_default: bool  # whether `pip install torch` gives this build


@dataclass(frozen=True)
class Distribution:
    """`fusedopt` itself when `torch` is None, otherwise a pair."""

    toolkit: Toolkit
    glibc: str
    pythons: tuple[str, ...]
    torch: Torch | None = None
    smoke: bool = False

    @property
    def label(self) -> str:
        if self.torch is None:
            return PROJECT
        return f"{self.toolkit.label}-torch{_undotted(self.torch.minor)}"

    @property
    def name(self) -> str:
        return f"{PROJECT}-{self.label}" if self.torch else PROJECT

    @property
    def package(self) -> str:
        return self.name.replace("-", "_")

    @property
    def platform(self) -> str:
        return f"manylinux_{self.glibc.replace('.', '_')}_x86_64"

    @property
    def backends(self) -> dict[str, str]:
        """The name of each backend, by binding."""
        if self.torch is None:
            return {"portable": "portable"}
        return {binding: f"{self.label}-{binding}" for binding in ("linked", "portable")}


@dataclass(frozen=True)
class Target:
    """One wheel."""

    distribution: Distribution
    python: str

    @property
    def python_tag(self) -> str:
        return f"cp{_undotted(self.python)}"

    @property
    def label(self) -> str:
        return f"{self.distribution.label}-{self.python_tag}"

    def filename(self, version: str) -> str:
        platform = self.distribution.platform
        if self.distribution.glibc == "2.17":
            platform = f"manylinux2014_x86_64.{platform}"  # pip before 20.3 knows only this alias
        tag = self.python_tag
        return f"{self.distribution.package}-{version}-{tag}-{tag}-{platform}.whl"


@dataclass(frozen=True)
class Matrix:
    toolkits: tuple[Toolkit, ...]
    base: Distribution
    pairs: tuple[Distribution, ...]
    document: Document

    def find(self, name: str) -> Distribution:
        """Looks a distribution up by its full name or by its label."""
        known = {each.label: each for each in (self.base, *self.pairs)}
        return self._look_up("pair", name, known)

    def default_pair(self, minor: str) -> Distribution:
        """The pair for the build that `pip install torch==MINOR.*` gives."""
        return next(
            pair
            for pair in self.pairs
            if pair.torch and pair.torch.minor == minor and pair.torch.is_default
        )

    def select(self, names: Sequence[str] = (), pythons: Sequence[str] = ()) -> list[Target]:
        """The wheels of the named pairs, or of all, after the `fusedopt` wheels that they need."""
        chosen = [self.find(name) for name in names] or list(self.pairs)
        targets = [
            Target(distribution, python)
            for distribution in chosen
            for python in distribution.pythons
            if not pythons or python in pythons
        ]
        # Every word of the request must yield a wheel, or a typo would pass for a success.
        for distribution in chosen if names else []:
            if not any(target.distribution == distribution for target in targets):
                raise _no_such_python(distribution.label, pythons[0], [distribution])
        for python in pythons:
            if not any(target.python == python for target in targets):
                raise _no_such_python(" or ".join(names) or "the matrix", python, chosen)
        needed = [Target(self.base, python) for python in _ascending(t.python for t in targets)]
        return list(dict.fromkeys(needed + targets))

    def select_exactly(self, labels: Sequence[str]) -> list[Target]:
        known = {target.label: target for target in self.select()}
        return [self._look_up("wheel", label, known) for label in dict.fromkeys(labels)]

    def _look_up(self, kind: str, name: str, known: dict[str, T]) -> T:
        spelling = canonicalize_name(name)
        label = spelling if spelling in known else spelling.removeprefix(f"{PROJECT}-")
        if label not in known:
            hint = schema.suggest(label, list(known))
            raise FactoryError(f"{self.document.path.name} has no {kind} '{name}'; {hint}")
        return known[label]


def load(path: Path) -> Matrix:
    document = Document(path)
    file = schema.parse(document)
    toolkits = {
        cuda: Toolkit(
            cuda, row.source, row.gcc, row.driver, tuple(sorted(row.archs)), tuple(sorted(row.ptx))
        )
        for cuda, row in sorted(file.toolkits.items(), key=lambda item: Version(item[0]))
    }
    pairs = []
    for row in sorted(file.pairs, key=lambda row: (Version(row.torch), Version(row.cuda))):
        overrides = row.model_dump(exclude_none=True, include=set(schema.TorchRow.model_fields))
        facts = file.torch[row.torch].model_copy(update=overrides)
        torch = Torch(row.torch, facts.cxx11_abi, facts.cxx, row.cuda == facts.default_cuda)
        pythons = _ascending(facts.pythons)
        pairs.append(Distribution(toolkits[row.cuda], facts.glibc, pythons, torch, row.smoke))
    pythons = _ascending(python for pair in pairs for python in pair.pythons)
    base = Distribution(toolkits[file.base.cuda], file.base.glibc, pythons)
    return Matrix(tuple(toolkits.values()), base, tuple(pairs), document)


def _no_such_python(what: str, python: str, chosen: Iterable[Distribution]) -> FactoryError:
    offered = ", ".join(_ascending(python for each in chosen for python in each.pythons))
    return FactoryError(f"{what} has no wheel for Python {python}; use one of {offered}")


def _ascending(versions: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(versions), key=Version))


def _undotted(version: str) -> str:
    return version.replace(".", "")
