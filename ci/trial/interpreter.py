"""A Python for any processor. One for another processor than the factory's runs under qemu."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from ci.host import conda, toolchains
from ci.host.workshop import Workshop
from ci.matrix import X86_64, Processor

EMULATED_GLIBC, _LINUX = "2.28", "4.18"  # the oldest that qemu, and torch for aarch64, run on
_EMULATED_CPU = "neoverse-n1"  # qemu's default has SVE, which it emulates very slowly


@dataclass(frozen=True)
class Interpreter:
    prefix: Path
    emulator: tuple[str, ...] = ()  # the start of a command that runs one of its programs
    emulator_folders: tuple[Path, ...] = ()

    @property
    def folders(self) -> tuple[Path, ...]:
        return self.prefix, *self.emulator_folders

    @property
    def command(self) -> tuple[str, ...]:
        return *self.emulator, str(self.prefix / "bin" / "python")

    def pip(self, venv: Path) -> tuple[str, ...]:
        """Its own pip, as the factory's may be too new for it."""
        return *self.command, *toolchains.PIP_ARGUMENTS, f"--python={venv}"

    def make_venv(self, shop: Workshop, folder: Path) -> None:
        shop.log.run(*self.command, "-m", "venv", "--without-pip", folder)
        if self.emulator:
            # Python takes this script for its executable, so its children are emulated too.
            qemu, *arguments = map(shlex.quote, self.command)
            script = folder / "bin" / "python"
            script.unlink()
            script.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" {" ".join(arguments)} "$@"\n')
            script.chmod(0o755)


def provide(shop: Workshop, version: str, processor: Processor) -> Interpreter:
    if processor.is_native:
        return Interpreter(toolchains.python(shop, version))

    specs = (f"python {version}.*", "pip", "libstdcxx")
    system = conda.System(processor, EMULATED_GLIBC, _LINUX)
    prefix = conda.environment(shop.cache, shop.log, f"python-{version}", *specs, system=system)
    tools = (f"qemu-execve-{processor.name}", f"sysroot_{processor.conda} {EMULATED_GLIBC}.*")
    system = conda.System(X86_64, EMULATED_GLIBC, _LINUX)
    qemu = conda.environment(shop.cache, shop.log, f"qemu-{processor.name}", *tools, system=system)
    emulator = (
        str(qemu / "bin" / f"qemu-execve-{processor.name}"),
        *("-cpu", _EMULATED_CPU),
        *("-L", str(qemu / processor.triplet / "sysroot")),
        *("-E", f"LD_LIBRARY_PATH={prefix / 'lib'}"),
    )
    return Interpreter(prefix, emulator, (qemu,))
