"""matrix.yaml resolved into distributions, and the wheels that a request selects from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from packaging.utils import canonicalize_name
from packaging.version import Version

from ci import FactoryError
from ci.matrix import consistency, schema
from ci.matrix.document import Document
from ci.matrix.model import PROJECT, Distribution, Target, Toolkit, Torch
from ci.processors import AARCH64, X86_64, Processor

T = TypeVar("T")

_AARCH64_GLIBC = "2.17"  # Away from its own processor, auditwheel gives the oldest tag that fits.


@dataclass(frozen=True)
class Matrix:
    toolkits: tuple[Toolkit, ...]
    distributions: tuple[Distribution, ...]  # for each processor, `fusedopt` and then its pairs
    home: schema.Home | None
    document: Document

    @property
    def wheels(self) -> list[Target]:
        """A whole release."""
        return [Target(each, python) for each in self.distributions for python in each.pythons]

    @property
    def links(self) -> str | None:
        """The page of released wheels, for pip's --find-links."""
        return f"{self.home.site}/wheels/" if self.home else None

    def pairs(self, processor: Processor = X86_64) -> list[Distribution]:
        return [each for each in self.distributions if each.torch and each.processor == processor]

    def find(self, name: str, processor: Processor = X86_64) -> Distribution:
        """Looks a distribution up by its full name or by its label."""
        everywhere = {each.label: each.label for each in self.distributions}
        label = self._look_up("pair", name, everywhere)
        for each in self.distributions:
            if (each.label, each.processor) == (label, processor):
                return each
        raise FactoryError(f"{self.document.path.name} has no {label} for {processor.name}")

    def default_pair(self, minor: str) -> Distribution:
        """The pair for the build that `pip install torch==MINOR.*` gives on x86-64."""
        return next(
            pair
            for pair in self.pairs()
            if pair.torch and pair.torch.minor == minor and pair.torch.is_default
        )

    def select(
        self, names: Sequence[str] = (), pythons: Sequence[str] = (), processor: Processor = X86_64
    ) -> list[Target]:
        """The wheels of the named pairs, or of all, after the `fusedopt` wheels that they need."""
        base = self.find(PROJECT, processor)
        chosen = [self.find(name, processor) for name in names] or self.pairs(processor) or [base]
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
        needed = [Target(base, python) for python in _ascending(t.python for t in targets)]
        return list(dict.fromkeys(needed + targets))

    def select_exactly(self, labels: Sequence[str]) -> list[Target]:
        known = {target.label: target for target in self.wheels}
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
    if problems := list(consistency.problems(file)):
        raise document.error(problems)

    native, cross = {}, {}
    for cuda, row in sorted(file.toolkits.items(), key=lambda item: Version(item[0])):
        archs, ptx = tuple(sorted(row.archs)), tuple(sorted(row.ptx))
        native[cuda] = Toolkit(cuda, row.source, row.gcc, row.driver, archs, ptx)
        if row.aarch64:
            archs = tuple(sorted(row.aarch64.archs))
            cross[cuda] = replace(native[cuda], gcc=row.aarch64.gcc, archs=archs, processor=AARCH64)

    rows = sorted(file.pairs, key=lambda row: (Version(row.torch), Version(row.cuda)))
    pairs = [_pair(file, row, native[file.toolkit_of(row)]) for row in rows]
    distributions = [Distribution(native[file.base.cuda], file.base.glibc, _pythons(pairs)), *pairs]
    if file.base.aarch64:
        arm = [
            replace(
                _pair(file, row, cross[file.toolkit_of(row, aarch64=True)]), glibc=_AARCH64_GLIBC
            )
            for row in rows
            if row.aarch64
        ]
        distributions += [
            Distribution(cross[file.base.cuda], _AARCH64_GLIBC, _pythons(arm or pairs)),
            *arm,
        ]
    return Matrix((*native.values(), *cross.values()), tuple(distributions), file.home, document)


def _pair(file: schema.MatrixFile, row: schema.PairRow, toolkit: Toolkit) -> Distribution:
    overrides = row.model_dump(exclude_none=True, include=set(schema.TorchRow.model_fields))
    facts = file.torch[row.torch].model_copy(update=overrides)
    torch = Torch(row.torch, row.cuda, facts.cxx11_abi, facts.cxx, row.cuda == facts.default_cuda)
    return Distribution(toolkit, facts.glibc, _ascending(facts.pythons), torch, row.smoke)


def _no_such_python(what: str, python: str, chosen: Iterable[Distribution]) -> FactoryError:
    offered = ", ".join(_pythons(chosen))
    return FactoryError(f"{what} has no wheel for Python {python}; use one of {offered}")


def _pythons(distributions: Iterable[Distribution]) -> tuple[str, ...]:
    return _ascending(python for each in distributions for python in each.pythons)


def _ascending(versions: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(versions), key=Version))
