"""Reads the sources in DeepSpeed's package, and says whether its ops are the known ones.

An op is served if DeepSpeed calls it with the known arguments, and what it does is known: either
the release is in the known range, or the kernel's text is that of the range's newest release.
"""

from __future__ import annotations

import ast
import hashlib
import re
import textwrap
from pathlib import Path

from ._contracts import CONTRACTS, NEWEST, OLDEST, Contract


def contracts_of(package: Path, version: str) -> list[Contract]:
    """Those for the ops that this release has. A later release is expected to have them all."""
    builders = package / "ops" / "op_builder"
    return [
        contract
        for contract in CONTRACTS
        if version_key(version) > version_key(NEWEST)
        or any((folder / f"{contract.op}.py").exists() for folder in (builders, builders / "cpu"))
    ]


def objection(contract: Contract, package: Path, version: str) -> str | None:
    """Why this DeepSpeed's op may not be the one that fusedopt implements."""
    try:
        if contract.caller:
            calls = call_digests(contract, package)
            if not calls or not calls.issubset(contract.calls):
                caller = contract.optimizer or contract.caller
                return f"{caller} calls it in a way that fusedopt does not know"
        if version_key(OLDEST) <= version_key(version) <= version_key(NEWEST):
            return None
        if kernel_digest(contract, package) != contract.kernel:
            return f"its kernel is not that of a known release ({OLDEST} to {NEWEST})"
    except (OSError, SyntaxError, UnicodeError) as error:
        return f"its source cannot be read ({error})"
    return None


def caller_file(contract: Contract, package: Path) -> Path:
    return package.joinpath(*contract.caller.split(".")).with_suffix(".py")


def calls_in(contract: Contract, package: Path) -> list[ast.Call]:
    return [
        node
        for node in ast.walk(ast.parse(caller_file(contract, package).read_bytes()))
        if isinstance(node, ast.Call)
        and re.fullmatch(contract.functions, ast.unparse(node.func).rpartition(".")[2])
    ]


def call_digests(contract: Contract, package: Path) -> set[str]:
    return {_digest(ast.unparse(call)) for call in calls_in(contract, package)}


def kernel_digest(contract: Contract, package: Path) -> str:
    text = (package / "ops" / "csrc" / contract.kernel_file).read_text(encoding="utf-8")
    definitions = re.findall(rf"^(?:{contract.definitions}).*?^}}", text, re.MULTILINE | re.DOTALL)
    return _digest("".join(re.sub(r"//.*", "", "\n".join(definitions)).split()))


def step_digest(source: str) -> str:
    """Of a method. Docstring, comment lines and blank lines do not count."""
    lines = re.sub(r'""".*?"""', "", textwrap.dedent(source), count=1, flags=re.DOTALL).splitlines()
    return _digest("\n".join(line for line in lines if line.strip()[:1] not in ("", "#")))


def version_key(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
