"""The committed files that derive from the matrix: the loader's data and the docs' tables."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ci import FactoryError
from ci.matrix.model import Distribution, Matrix

LOADER_DATA = Path("python/fusedopt/_loader/wheels.json")
MANUAL = Path("docs/wheels.md")

Table = list[list[str]]  # the first row holds the headings


def outdated(matrix: Matrix, root: Path) -> dict[Path, str]:
    """The right text of each generated file that does not have it."""
    manual = (root / MANUAL).read_text(encoding="utf-8")
    for name, table in (("wheels", wheel_table(matrix)), ("toolkits", toolkit_table(matrix))):
        manual = _fill(manual, name, table)
    wanted = {root / LOADER_DATA: loader_data(matrix), root / MANUAL: manual}
    return {
        path: text
        for path, text in wanted.items()
        if not path.exists() or path.read_text(encoding="utf-8") != text
    }


def loader_data(matrix: Matrix) -> str:
    def describe(distribution: Distribution) -> dict[str, object]:
        facts: dict[str, object] = {
            "name": distribution.name,
            "cuda": distribution.toolkit.cuda,
            "pythons": distribution.pythons,
            "glibc": distribution.glibc,
        }
        if torch := distribution.torch:
            facts |= {"torch": torch.minor, "cxx11_abi": torch.cxx11_abi}
            facts["default"] = torch.is_default
        return facts

    data = {
        "format": 1,
        "toolkits": {
            each.cuda: {"archs": each.arch_names, "ptx": each.ptx_names, "driver": each.driver}
            for each in matrix.toolkits
        },
        "base": describe(matrix.base),
        "pairs": [describe(pair) for pair in matrix.pairs],
    }
    # One line for each list of words keeps the diffs of this file readable.
    text = json.dumps(data, indent=2)
    return re.sub(r"\[[^\[\]{}]*\]", lambda words: json.dumps(json.loads(words[0])), text) + "\n"


def wheel_table(matrix: Matrix) -> Table:
    table = [["Wheel", "torch", "CUDA", "cxx11 ABI", "Python", "Oldest glibc"]]
    for each in (matrix.base, *matrix.pairs):
        torch, cuda, abi = "any", each.toolkit.cuda, "any"
        if each.torch:
            torch, abi = each.torch.minor, "yes" if each.torch.cxx11_abi else "no"
            cuda += " (default)" * each.torch.is_default
        table.append([each.name, torch, cuda, abi, ", ".join(each.pythons), each.glibc])
    return table


def toolkit_table(matrix: Matrix) -> Table:
    return [["CUDA", "Machine code", "PTX", "Oldest driver"]] + [
        [each.cuda, ", ".join(each.arch_names), ", ".join(each.ptx_names) or "none", each.driver]
        for each in matrix.toolkits
    ]


def markdown(table: Table) -> str:
    rows: Iterable[Sequence[str]] = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _fill(text: str, name: str, table: Table) -> str:
    opening, closing = f"<!-- {name}: generated from matrix.yaml -->\n", "<!-- end -->"
    before, _, rest = text.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise FactoryError(f"{MANUAL} needs the lines `{opening.strip()}` and `{closing}`")
    return before + opening + markdown(table) + closing + after
