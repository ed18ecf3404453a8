"""The processors that wheels are built for, and what each tool calls them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Processor:
    name: str  # as `uname -m` and a wheel's tag have it
    conda: str
    elf: str
    nvcc: str  # the toolkit's folder under targets/
    loader: str

    @property
    def is_native(self) -> bool:
        """The factory runs on x86-64. For others it cross-compiles, and steps under qemu."""
        return self == X86_64

    @property
    def triplet(self) -> str:
        return f"{self.name}-conda-linux-gnu"

    def qualify(self, label: str) -> str:
        return label if self.is_native else f"{label}-{self.name}"


X86_64 = Processor("x86_64", "linux-64", "EM_X86_64", "x86_64-linux", "ld-linux-x86-64.so.2")
AARCH64 = Processor("aarch64", "linux-aarch64", "EM_AARCH64", "sbsa-linux", "ld-linux-aarch64.so.1")
PROCESSORS = {each.name: each for each in (X86_64, AARCH64)}
