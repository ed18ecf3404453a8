"""Words the steps that install a wheel. None can touch torch or ask an index for our names."""

from __future__ import annotations

import shlex

from .catalog import Catalog, Wheel
from .machine import Machine

# --no-index also sets aside the indexes in pip's configuration, where anyone may own our names.
_PIP = "pip install --no-index --no-deps"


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
    options = "--force-reinstall --find-links" if again else "--find-links"
    install = f"{_PIP} {options} {shlex.join([catalog.links or 'wheelhouse', *requirements])}"
    if catalog.links:
        return (install,)
    build = f"scripts/build-wheels {wheel.name.removeprefix('fusedopt-')} --python {machine.python}"
    where = "in fusedopt's source tree"
    if wheel.processor != "x86_64":
        build, where = f"{build} --arch {wheel.processor}", f"on an x86-64 machine, {where}"
    return f"{where}, run {build}", install


def source_build_step(machine: Machine) -> str:
    archs = ";".join(sorted({gpu.arch.removeprefix("sm_") for gpu in machine.gpus}))
    settings = f'FUSEDOPT_CUDA=ON FUSEDOPT_CUDA_ARCHS="{archs}" ' if archs else ""
    return f"in fusedopt's source tree, run {settings}pip install --no-deps ."
