"""What a shared library asks of the system that loads it, and what it offers."""

import io
import re
from collections.abc import Iterable
from dataclasses import dataclass

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection
from elftools.elf.sections import SymbolTableSection

# A mangled name in one of torch's namespaces, and how it spells std::string under each ABI
_TORCH_SYMBOL = re.compile(r"_ZNK?(2at|3c10|5torch|6caffe2)")
_NEW_STRING = re.compile(r"St7__cxx11|B5cxx11")
_OLD_STRING = re.compile(r"[EKR]Ss(?![a-z]{2})")


@dataclass(frozen=True)
class Library:
    machine: str
    needed: set[str]
    search_paths: list[str]
    symbol_versions: set[str]  # such as GLIBC_2.14
    imports: set[str]
    exports: set[str]


def read(content: bytes) -> Library:
    file = ELFFile(io.BytesIO(content))
    library = Library(file["e_machine"], set(), [], set(), set(), set())
    for section in file.iter_sections():
        if isinstance(section, DynamicSection):
            library.needed.update(_texts(section, "needed"))
            for paths in _texts(section, "rpath") + _texts(section, "runpath"):
                library.search_paths.extend(paths.split(":"))
        elif isinstance(section, GNUVerNeedSection):
            for _, versions in section.iter_versions():
                library.symbol_versions.update(version.name for version in versions)
        elif isinstance(section, SymbolTableSection) and section.name == ".dynsym":
            for symbol in section.iter_symbols():
                is_import = symbol["st_shndx"] == "SHN_UNDEF"
                (library.imports if is_import else library.exports).add(symbol.name)
    return library


def string_abis(symbols: Iterable[str]) -> set[bool]:
    """The values of _GLIBCXX_USE_CXX11_ABI that the names of torch's functions bear witness to."""
    of_torch = list(filter(_TORCH_SYMBOL.match, symbols))
    spellings = {True: _NEW_STRING, False: _OLD_STRING}
    return {abi for abi, spelling in spellings.items() if any(map(spelling.search, of_torch))}


def _texts(section: DynamicSection, kind: str) -> list[str]:
    return [getattr(tag, kind) for tag in section.iter_tags(f"DT_{kind.upper()}")]
