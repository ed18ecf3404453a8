"""Recognizes the DeepSpeed code that fusedopt stands in for, from the sources in its package.

An op is served if DeepSpeed calls it with the known arguments, and its arithmetic is known: either
the release is in the range below, or the kernel's text is that of the range's newest release.
The texts are known by their digests. docs/deepspeed.md says how to add a release.
"""

import ast
import hashlib
import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

OLDEST, NEWEST = "0.14.5", "0.20.3"


@dataclass(frozen=True)
class Contract:
    op: str
    builder: str
    module: str  # Under deepspeed.ops. It has the class that calls the op.
    optimizer: str
    functions: str  # A pattern for the names of the served functions that take arguments.
    calls: frozenset[str]
    kernel_file: str  # Under ops/csrc.
    kernels: str  # A pattern for the first lines of the definitions that hold the arithmetic.
    kernel: str
    steps: frozenset[str]  # The `step` methods that the op's shortcut is equivalent to.


CONTRACTS = (
    Contract(
        op="fused_adam",
        builder="FusedAdamBuilder",
        module="adam.fused_adam",
        optimizer="FusedAdam",
        functions=r"multi_tensor_applier|multi_tensor_adam",
        calls=frozenset({"4570222dbb25", "7dbf82b25bb7", "b0fd51ae3ddf"}),
        kernel_file="adam/multi_tensor_adam.cu",
        kernels=r"struct AdamFunctor|void multi_tensor_adam_cuda",
        kernel="05f423d9147e",
        steps=frozenset({"aa6ed7cd54e1"}),
    ),
    Contract(
        op="cpu_adam",
        builder="CPUAdamBuilder",
        module="adam.cpu_adam",
        optimizer="DeepSpeedCPUAdam",
        functions=r"create_adam|adam_update(_scaled(_copy)?)?",
        calls=frozenset({"467cacd36f6c", "73fa35355c7f", "da55396b659c", "dc760fdc6db9"}),
        kernel_file="adam/cpu_adam_impl.cpp",
        kernels=r"void Adam_Optimizer::Step_1",
        kernel="116e6ebdc203",
        steps=frozenset({"7ba0f281cc4f", "fe0847b2989a"}),
    ),
    Contract(
        op="fused_lamb",
        builder="FusedLambBuilder",
        module="lamb.fused_lamb",
        optimizer="FusedLamb",
        functions=r"lamb",
        calls=frozenset({"7f11e092b0b0"}),
        kernel_file="lamb/fused_lamb_cuda_kernel.cu",
        kernels=r"__global__ void lamb_cuda_kernel_part|void fused_lamb_cuda",
        kernel="80a360dd7fa5",
        steps=frozenset({"816a4cb75a62"}),
    ),
)


def objection(contract: Contract, package: Path, version: str) -> str | None:
    """Why this DeepSpeed's op may not be the one that fusedopt implements."""
    try:
        calls = call_digests(contract, package)
        if not calls or not calls <= contract.calls:
            return f"{contract.optimizer} calls it in a way that fusedopt does not know"
        if _numbers(OLDEST) <= _numbers(version) <= _numbers(NEWEST):
            return None
        if kernel_digest(contract, package) != contract.kernel:
            return f"its kernel is not that of a known release ({OLDEST} to {NEWEST})"
    except (OSError, SyntaxError, UnicodeError) as error:
        return f"its source cannot be read ({error})"
    return None


def call_digests(contract: Contract, package: Path) -> set[str]:
    path = package.joinpath("ops", *contract.module.split(".")).with_suffix(".py")
    return {
        _digest(ast.unparse(node))
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        and re.fullmatch(contract.functions, ast.unparse(node.func).rpartition(".")[2])
    }


def kernel_digest(contract: Contract, package: Path) -> str:
    text = (package / "ops" / "csrc" / contract.kernel_file).read_text(encoding="utf-8")
    definitions = re.findall(rf"^(?:{contract.kernels}).*?^}}", text, re.MULTILINE | re.DOTALL)
    return _digest("".join(re.sub(r"//.*", "", "\n".join(definitions)).split()))


def step_digest(method: Callable[..., object]) -> str | None:
    """Docstring, comment lines and blank lines do not count."""
    try:
        text = textwrap.dedent(inspect.getsource(method))
    except (OSError, TypeError):
        return None
    lines = re.sub(r'""".*?"""', "", text, count=1, flags=re.DOTALL).splitlines()
    return _digest("\n".join(line for line in lines if line.strip()[:1] not in ("", "#")))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
