"""The committed files that derive from the matrix: the loader's data and the docs' tables."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from ci import FactoryError
from ci.matrix.model import Distribution
from ci.matrix.selection import Matrix

LOADER_DATA = Path("python/fusedopt/_loader/wheels.json")
MANUAL = Path("docs/wheels.md")

Table = list[list[str]]  # the first row holds the headings


def outdated(matrix: Matrix, root: Path) -> dict[Path, str]:
    """The right text of each generated file that does not have it."""
    manual = (root / MANUAL).read_text(encoding="utf-8")
    for name, table in (
        ("wheels", wheel_table(matrix.distributions)),
        ("toolkits", toolkit_table(matrix)),
    ):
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
            "toolkit": distribution.toolkit.label,
            "pythons": distribution.pythons,
            "glibc": distribution.glibc,
        }
        if torch := distribution.torch:
            facts |= {"torch": torch.minor, "cuda": torch.cuda, "cxx11_abi": torch.cxx11_abi}
            facts["default"] = torch.is_default
        return facts

    def listed(rows: Iterable[object]) -> str:
        """A line for each row keeps the diffs of this file readable."""
        return "[\n" + ",\n".join(f"    {json.dumps(row)}" for row in rows) + "\n  ]"

    toolkits = (
        {
            "label": each.label,
            "processor": each.processor.name,
            "cuda": each.cuda,
            "driver": each.driver,
            "archs": each.arch_names,
            "ptx": each.ptx_names,
        }
        for each in matrix.toolkits
    )
    fields = {
        "links": json.dumps(matrix.links),
        "toolkits": listed(toolkits),
        "wheels": listed(map(describe, matrix.distributions)),
    }
    return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in fields.items()) + "\n}\n"


def wheel_table(distributions: Iterable[Distribution]) -> Table:
    table = [["Wheel", "torch", "CUDA", "cxx11 ABI", "Python", "Oldest glibc", "Processors"]]
    rows: dict[tuple[object, ...], list[str]] = {}
    for each in distributions:
        key = each.name, each.pythons, each.toolkit.cuda
        if row := rows.get(key):
            row[-1] += f", {each.processor.name}"
            continue
        torch, cuda, abi = "any", each.toolkit.cuda, "any"
        if each.torch:
            torch, abi = each.torch.minor, "yes" if each.torch.cxx11_abi else "no"
            cuda = each.torch.cuda + " (default)" * each.is_on_pypi
            cuda += f", built with {each.toolkit.cuda}" * (each.toolkit.cuda != each.torch.cuda)
        facts = [torch, cuda, abi, ", ".join(each.pythons), each.glibc, each.processor.name]
        rows[key] = [each.name, *facts]
    names = [row[0] for row in rows.values()]
    return [*table, *sorted(rows.values(), key=lambda row: names.index(row[0]))]


def toolkit_table(matrix: Matrix) -> Table:
    table = [["CUDA", "Processor", "Machine code", "PTX", "Oldest driver"]]
    for each in matrix.toolkits:
        code = [", ".join(each.arch_names), ", ".join(each.ptx_names) or "none"]
        table.append([each.cuda, each.processor.name, *code, each.driver])
    return table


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
