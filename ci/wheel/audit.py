"""Checks a wheel's bytes against what the matrix and its own name promise."""

import base64
import csv
import hashlib
import json
import re
import subprocess
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from email.message import Message
from email.parser import BytesParser
from pathlib import Path

from elftools.common.exceptions import ELFError
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from ci import FactoryError
from ci.matrix import Target
from ci.wheel import elf, project, torch_builds
from ci.wheel.sources import Sources

MAX_BYTES = 25_000_000

_SYSTEM_LIBRARIES = {
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
}
_TORCH_LIBRARIES = {"libc10.so", "libtorch_cpu.so", "libtorch_python.so"}
_LIBSTDCXX_SYMBOL = re.compile(r"_Z(T[ISV])?N?K?S[atso]|_Z(nw|na|dl|da)")
_NEWEST_LIBGCC = {"2.17": "4.8.0", "2.28": "7.0.0"}  # from the manylinux policies

Findings = Iterator[str]


def check(path: Path, target: Target, sources: Sources, cuobjdump: Path) -> None:
    """Raises one error that lists every rule that the wheel breaks."""
    try:
        with zipfile.ZipFile(path) as archive:
            files = {m.filename: archive.read(m) for m in archive.infolist() if not m.is_dir()}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        findings = [f"it is not a whole zip file: {error}"]
    else:
        findings = list(_Audit(path, files, target, sources, cuobjdump).findings())
    if findings:
        raise FactoryError("\n- ".join([f"{path.name} fails the audit:", *findings]))


@dataclass(frozen=True)
class _Audit:
    path: Path
    files: dict[str, bytes]
    target: Target
    sources: Sources
    cuobjdump: Path

    def findings(self) -> Findings:
        if (size := self.path.stat().st_size) > MAX_BYTES:
            yield f"its size is {size:,} bytes, and the limit is {MAX_BYTES:,}"
        yield from _compare("its file name", self.path.name, self._filename)
        yield from self._layout()
        if missing := sorted(self._required_files - self.files.keys()):
            yield f"it lacks {', '.join(missing)}"
            return
        yield from self._metadata()
        yield from self._record()
        for binding in self.target.distribution.backends:
            yield from (f"{binding} backend: {finding}" for finding in self._backend(binding))

    @property
    def _filename(self) -> str:
        return self.target.filename(self.sources.version)

    @property
    def _dist_info(self) -> str:
        return f"{self.target.distribution.package}-{self.sources.version}.dist-info"

    def _module(self, binding: str) -> str:
        return f"{self.target.distribution.package}/_{binding}{self.target.extension_suffix}"

    def _description(self, binding: str) -> str:
        return f"{self.target.distribution.package}/{binding}.backend.json"

    @property
    def _required_files(self) -> set[str]:
        distribution = self.target.distribution
        return {
            f"{distribution.package}/__init__.py",
            *(f"{self._dist_info}/{name}" for name in ("METADATA", "RECORD", "WHEEL")),
            *map(self._module, distribution.backends),
            *map(self._description, distribution.backends),
        }

    def _headers(self, name: str) -> Message:
        return BytesParser().parsebytes(self.files[f"{self._dist_info}/{name}"])

    def _layout(self) -> Findings:
        for name in sorted(self.files.keys() - self._required_files):
            if name.partition("/")[0] not in (self.target.distribution.package, self._dist_info):
                yield f"{name} is outside its package, where another wheel could own it too"
            elif name.endswith(".backend.json") or self.files[name].startswith(b"\x7fELF"):
                yield f"{name} belongs to none of its backends"

    def _metadata(self) -> Findings:
        distribution, headers = self.target.distribution, self._headers("METADATA")
        yield from _compare("the name in METADATA", headers["Name"], distribution.name)
        yield from _compare("the version in METADATA", headers["Version"], self.sources.version)
        required = [line for line in headers.get_all("Requires-Dist", []) if "extra ==" not in line]
        expected = project.requirements(self.sources, distribution)
        yield from _compare("Requires-Dist", _normalized(required), _normalized(expected))
        tags = sorted(map(str, parse_wheel_filename(self._filename)[3]))
        yield from _compare("Tag in WHEEL", sorted(self._headers("WHEEL").get_all("Tag", [])), tags)

    def _record(self) -> Findings:
        record = f"{self._dist_info}/RECORD"
        rows = csv.reader(self.files[record].decode(errors="replace").splitlines())
        recorded = {row[0]: row[1] for row in rows if len(row) > 1}
        for name in sorted((recorded.keys() | self.files.keys()) - {record}):
            if name not in self.files or recorded.get(name) != _record_hash(self.files[name]):
                yield f"{name} does not match RECORD"

    def _backend(self, binding: str) -> Findings:
        yield from self._described_facts(binding)
        content = self.files[self._module(binding)]
        try:
            library = elf.read(content)
        except ELFError as error:
            yield f"its module is no shared library: {error}"
            return
        yield from _compare(
            "its processor", library.machine, self.target.distribution.processor.elf
        )
        yield from self._gpu_code(content)
        yield from self._symbol_versions(library)
        yield from self._linkage(binding, library)
        if binding == "linked":
            yield from self._abi(content, library)

    def _described_facts(self, binding: str) -> Findings:
        """The loader and `info` believe this file without opening the module."""
        distribution = self.target.distribution
        torch = distribution.torch if binding == "linked" else None
        expected = {
            "name": distribution.backends[binding],
            "binding": binding,
            "module": f"{distribution.package}._{binding}",
            "version": self.sources.version,
            "cuda": distribution.toolkit.cuda,
            "archs": distribution.toolkit.arch_names,
            "ptx": distribution.toolkit.ptx_names,
            "torch": torch and torch_builds.linked_version(torch.minor),
            "cxx11_abi": torch and torch.cxx11_abi,
        }
        try:
            described = dict(json.loads(self.files[self._description(binding)]))
        except (TypeError, ValueError):
            yield "its description is not a JSON object"
            return
        if isinstance(version := described.get("torch"), str):
            described["torch"] = version.partition("+")[0]  # any build of that release will do
        for key, value in expected.items():
            yield from _compare(f"`{key}` in its description", described.get(key), value)

    def _gpu_code(self, content: bytes) -> Findings:
        toolkit = self.target.distribution.toolkit
        with tempfile.NamedTemporaryFile(suffix=".so") as module:
            Path(module.name).write_bytes(content)
            command = [str(self.cuobjdump), "--list-elf", "--list-ptx", module.name]
            answer = subprocess.run(command, capture_output=True, text=True, check=False)
        if answer.returncode != 0:
            yield f"cuobjdump cannot list its GPU code: {answer.stderr.strip()}"
            return
        for kind, ending, archs in (
            ("machine code", "cubin", toolkit.archs),
            ("PTX", "ptx", toolkit.ptx),
        ):
            found = {int(arch) for arch in re.findall(rf"\.sm_([0-9]+)\.{ending}\b", answer.stdout)}
            yield from _compare(f"the {kind} that cuobjdump lists", sorted(found), list(archs))

    def _symbol_versions(self, library: elf.Library) -> Findings:
        glibc = self.target.distribution.glibc
        newest = {"GLIBC": glibc, "GCC": _NEWEST_LIBGCC[glibc]}
        for name in sorted(library.symbol_versions):
            family, _, version = name.partition("_")
            if family in ("GLIBCXX", "CXXABI"):
                yield f"it needs {name} of the system's libstdc++, which must be linked statically"
            elif not (
                family in newest
                and re.fullmatch(r"[0-9]+(\.[0-9]+)*", version)
                and Version(version) <= Version(newest[family])
            ):
                yield f"it needs {name}, which a system with glibc {glibc} lacks"

    def _linkage(self, binding: str, library: elf.Library) -> Findings:
        allowed = _SYSTEM_LIBRARIES | {self.target.distribution.processor.loader}
        allowed |= _TORCH_LIBRARIES if binding == "linked" else set()
        for name in sorted(library.needed - allowed):
            yield f"it needs the library {name}"
        for path in library.search_paths:
            if not path.startswith("$ORIGIN"):
                yield f"its RPATH leads into the build machine: {path!r}"
        if f"PyInit__{binding}" not in library.exports:
            yield f"it does not export PyInit__{binding}"
        if leaked := sorted(name for name in library.exports if re.match(r"_*cuda[A-Z]", name)):
            yield f"it exports {leaked[0]}, which would clash with torch's CUDA runtime"
        # Some torch builds export parts of libstdc++, and another build of the release may not.
        if borrowed := sorted(filter(_LIBSTDCXX_SYMBOL.match, library.imports)):
            yield f"it imports {borrowed[0]}; link libstdc++.a ahead of torch's libraries"

    def _abi(self, content: bytes, library: elf.Library) -> Findings:
        torch = self.target.distribution.torch
        assert torch is not None
        # pybind11 spells the compiler's setting out in the key of its shared state.
        compiled = sorted({int(abi) for abi in re.findall(rb"_use_cxx11_abi_([01])", content)})
        yield from _compare("the ABI that it was compiled with", compiled, [int(torch.cxx11_abi)])
        for abi in elf.string_abis(library.imports) - {torch.cxx11_abi}:
            yield f"it calls a torch built with _GLIBCXX_USE_CXX11_ABI={int(abi)}"


def _compare(what: str, found: object, expected: object) -> Findings:
    if found != expected:
        yield f"{what} is {found!r} and should be {expected!r}"


def _normalized(requirements: list[str]) -> list[str]:
    try:
        return sorted(str(Requirement(line)) for line in requirements)
    except InvalidRequirement:
        return requirements


def _record_hash(content: bytes) -> str:
    encoded = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={encoded.decode().rstrip('=')}"
