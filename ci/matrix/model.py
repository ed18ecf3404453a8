"""Toolkits, distributions and wheels, and how each is named."""

from dataclasses import dataclass

from ci.processors import X86_64, Processor

PROJECT = "fusedopt"


@dataclass(frozen=True)
class Toolkit:
    cuda: str
    source: str
    gcc: str
    driver: str
    archs: tuple[int, ...]
    ptx: tuple[int, ...]
    processor: Processor = X86_64

    @property
    def label(self) -> str:
        return self.processor.qualify(f"cu{_undotted(self.cuda)}")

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
    cuda: str
    cxx11_abi: bool
    cxx: str | None  # overrides the standard that cmake/torch.cmake gives the release
    is_default: bool  # whether `pip install torch` gives this build

    @property
    def variant(self) -> str:
        """The end of this build's version, and the name of PyTorch's index for it."""
        return f"cu{_undotted(self.cuda)}"


@dataclass(frozen=True)
class Distribution:
    """`fusedopt` itself when `torch` is None, otherwise a pair."""

    toolkit: Toolkit
    glibc: str
    pythons: tuple[str, ...]
    torch: Torch | None = None
    smoke: bool = False

    @property
    def processor(self) -> Processor:
        return self.toolkit.processor

    @property
    def is_on_pypi(self) -> bool:
        """Whether its torch is known to be PyPI's. For aarch64, that is often a CPU build."""
        return self.torch is not None and self.torch.is_default and self.processor.is_native

    @property
    def label(self) -> str:
        if self.torch is None:
            return PROJECT
        return f"{self.torch.variant}-torch{_undotted(self.torch.minor)}"

    @property
    def name(self) -> str:
        return f"{PROJECT}-{self.label}" if self.torch else PROJECT

    @property
    def package(self) -> str:
        return self.name.replace("-", "_")

    @property
    def platform(self) -> str:
        return f"manylinux_{self.glibc.replace('.', '_')}_{self.processor.name}"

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
        return self.distribution.processor.qualify(f"{self.distribution.label}-{self.python_tag}")

    @property
    def extension_suffix(self) -> str:
        return f".cpython-{_undotted(self.python)}-{self.distribution.processor.name}-linux-gnu.so"

    def filename(self, version: str) -> str:
        platform = self.distribution.platform
        if self.distribution.glibc == "2.17":
            # pip before 20.3 knows only this alias.
            platform = f"manylinux2014_{self.distribution.processor.name}.{platform}"
        tag = self.python_tag
        return f"{self.distribution.package}-{version}-{tag}-{tag}-{platform}.whl"


def _undotted(version: str) -> str:
    return version.replace(".", "")
