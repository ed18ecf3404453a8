"""Reads the sources in DeepSpeed's package, and says whether its ops are the known ones.

An op is served if DeepSpeed calls it with the known arguments, and what it does is known: either
the release is in the known range, or it keeps the calls and the kernel's text of the range's newest
release. What a release only adds does not count.
"""

from __future__ import annotations

import ast
import hashlib
import re
import textwrap
from pathlib import Path

from ._bindings import exports_in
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
    in_range = version_key(OLDEST) <= version_key(version) <= version_key(NEWEST)
    try:
        if contract.caller:
            calls = call_digests(contract, package)
            is_whole = bool(calls) if in_range else calls.issuperset(contract.calls)
            if not is_whole or calls.difference(contract.calls, contract.older_calls):
                caller = contract.optimizer or contract.caller
                return f"{caller} calls it in a way that fusedopt does not know"
        if not in_range and kernel_digest(contract, package) != contract.kernel:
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
        if isinstance(node, ast.Call) and re.fullmatch(contract.functions, function_of(node))
    ]


def function_of(call: ast.Call) -> str:
    """`multi_tensor_applier` calls its first argument."""
    applies = ast.unparse(call.func).endswith("multi_tensor_applier") and call.args
    return ast.unparse(call.args[0] if applies else call.func).rpartition(".")[2]


def call_digests(contract: Contract, package: Path) -> set[str]:
    return {_digest(ast.unparse(call)) for call in calls_in(contract, package)}


def kernel_digest(contract: Contract, package: Path) -> str:
    text = (package / "ops" / "csrc" / contract.kernel_file).read_text(encoding="utf-8")
    if contract.exports:
        exports = sorted(exports_in(text).items())
        return _digest(repr([each for each in exports if re.fullmatch(contract.exports, each[0])]))
    pattern = rf"^(?:{contract.definitions})\b.*?^}}"
    definitions = re.findall(pattern, text, re.MULTILINE | re.DOTALL)
    return _digest("".join(re.sub(r"//.*", "", "\n".join(definitions)).split()))


def step_digest(source: str) -> str:
    """Of a method. Docstring, comment lines and blank lines do not count."""
    lines = re.sub(r'""".*?"""', "", textwrap.dedent(source), count=1, flags=re.DOTALL).splitlines()
    return _digest("\n".join(line for line in lines if line.strip()[:1] not in ("", "#")))


def version_key(version: str) -> list[int]:
    """Python refuses to convert a very long number, and its first digits are too large already."""
    return [int(number[:20]) for number in re.findall(r"\d+", version)[:3]]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
