"""Fetches what a linked backend needs of torch, and holds the matrix to torch's real wheels."""

import json
import re
import subprocess
import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from packaging.utils import parse_wheel_filename

from ci import FactoryError
from ci.host.toolchains import PIP, download_wheel, pip_platform_options
from ci.host.workshop import Workshop
from ci.matrix import X86_64, Distribution, Matrix, Processor, Target
from ci.wheel import elf

_NEEDED = re.compile(r"torch/(version\.py|include/.*|lib/lib(c10|torch_cpu|torch_python)\.so)")
_WHEEL_NAME = "wheel-name"


def linked_version(minor: str) -> str:
    """Wheels link against the first release of a minor and are tried beside its latest, so both
    ends of the range that they claim are exercised."""
    return f"{minor}.0"


def check_pythons(matrix: Matrix, targets: Sequence[Target]) -> None:
    """Refuses a Python that the matrix gives a torch release and pip's index does not."""
    minors_offered = cache(_minors_offered)
    problems = []
    for target in targets:
        torch = target.distribution.torch
        if torch is None:
            continue
        offered = minors_offered(target.python)
        # pip fails alike when offline and for a Python with no torch at all. If it answers for
        # the oldest Python, a second failure means the latter.
        if offered is None and minors_offered(matrix.distributions[0].pythons[0]):
            offered = _minors_offered(target.python) or set()
        if offered is not None and torch.minor not in offered:
            message = f"pip finds no torch {torch.minor} for Python {target.python}; remove it"
            problems.append(matrix.document.complaint(("torch", torch.minor, "pythons"), message))
    if problems:
        raise FactoryError("\n".join(dict.fromkeys(problems)))


def headers(shop: Workshop, matrix: Matrix, minor: str, processor: Processor) -> Path:
    """Returns a `torch` folder with the headers and the libraries to link.

    It comes from the release's default build and serves all of its pairs and Pythons, because the
    binding touches neither the CUDA nor the Python-specific parts of torch.
    """
    default = matrix.default_pair(minor)
    version = linked_version(minor)

    def fill(folder: Path) -> None:
        shop.log.progress(f"fetching the headers of torch {version}")
        options = _wheels_for(default.pythons[0], processor)
        with download_wheel(shop, *options, f"torch==={version}") as wheel:
            with zipfile.ZipFile(wheel) as archive:
                needed = [name for name in archive.namelist() if _NEEDED.fullmatch(name)]
                archive.extractall(folder, needed)
            (folder / _WHEEL_NAME).write_text(wheel.name)

    folder = shop.cache.entry(processor.qualify(f"torch-{version}"), _NEEDED.pattern, fill)
    if processor.is_native:  # which is the build that the row describes
        check_facts(matrix, default, folder / "torch", (folder / _WHEEL_NAME).read_text())
    return folder / "torch"


def check_facts(matrix: Matrix, default: Distribution, folder: Path, wheel_name: str) -> None:
    """Compares a release's row with its default build, unpacked in `folder`."""
    assert default.torch is not None
    cuda = re.search(r"^cuda\b.*'([0-9.]+)'", (folder / "version.py").read_text(), re.MULTILINE)
    exports = elf.read((folder / "lib" / "libc10.so").read_bytes()).exports
    platforms = {tag.platform for tag in parse_wheel_filename(wheel_name)[3]}
    is_old = any(re.match(r"manylinux(1|2014|_2_17)_", platform) for platform in platforms)
    facts = {
        "default_cuda": (default.torch.cuda, cuda[1] if cuda else "none"),
        "cxx11_abi": (default.torch.cxx11_abi, True in elf.string_abis(exports)),
        "glibc": (default.glibc, "2.17" if is_old else "2.28"),
    }
    for key, (stated, real) in facts.items():
        if stated != real:
            message = f"{wheel_name} has {json.dumps(real)}; write that here"
            place = ("torch", default.torch.minor, key)
            raise FactoryError(matrix.document.complaint(place, message))


def _minors_offered(python: str) -> set[str] | None:
    """None when pip cannot tell, as when offline; a warm cache must still build then."""
    command = [*PIP, "--retries=0", "index", "versions", "--json", "torch"]
    answer = subprocess.run(
        [*command, *_wheels_for(python, X86_64)], capture_output=True, check=False
    )
    if answer.returncode != 0:
        return None
    return {".".join(version.split(".")[:2]) for version in json.loads(answer.stdout)["versions"]}


def _wheels_for(python: str, processor: Processor) -> list[str]:
    return [f"--python-version={python}", *pip_platform_options(processor)]
