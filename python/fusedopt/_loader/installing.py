"""Words the steps that install a wheel. No command here can touch torch or ask a package index."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from .catalog import Catalog, Wheel
from .machine import Machine

# --no-index also sets aside the indexes in pip's configuration, where anyone may own our names.
_PIP = "pip install --no-index --no-deps"


def pip_command(links: str, requirements: Sequence[str], again: bool = False) -> str:
    options = "--force-reinstall --find-links" if again else "--find-links"
    return f"{_PIP} {options} {shlex.join([links, *requirements])}"


def install_steps(
    wheel: Wheel,
    machine: Machine,
    catalog: Catalog,
    *,
    again: bool = False,
    with_base: bool = False,
) -> tuple[str, ...]:
    names = ["fusedopt", wheel.name] if with_base else [wheel.name]
    requirements = [f"{name}=={machine.fusedopt}" for name in names]
    if catalog.links:
        return (pip_command(catalog.links, requirements, again),)
    build = f"scripts/build-wheels {wheel.name.removeprefix('fusedopt-')} --python {machine.python}"
    where = "in fusedopt's source tree"
    if wheel.processor != "x86_64":
        build, where = f"{build} --arch {wheel.processor}", f"on an x86-64 machine, {where}"
    return f"{where}, run {build}", pip_command("wheelhouse", requirements, again)


def source_build_step(machine: Machine) -> str:
    archs = ";".join(sorted({gpu.arch.removeprefix("sm_") for gpu in machine.gpus}))
    settings = f'FUSEDOPT_CUDA=ON FUSEDOPT_CUDA_ARCHS="{archs}" ' if archs else ""
    return f"in fusedopt's source tree, run {settings}pip install --no-deps ."
