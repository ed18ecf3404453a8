"""Words the steps that install fusedopt. None can touch torch or ask an index for our names."""

from __future__ import annotations

import shlex

from .catalog import Catalog, Wheel
from .device_code import DeviceCode
from .machine import Machine, major_minor

_IN_THE_SOURCES = "in fusedopt's source tree"
_WITH_THE_GPUS = "for GPUs on other nodes, add --cuda and --gpu, or it leaves their kernels out"
_FIRST_CUDA_OF_CONDA_FORGE = (12, 0)


def pip_install(machine: Machine, *arguments: str) -> str:
    """The command for this very interpreter, which a bare `pip` need not belong to."""
    python = machine.executable
    if machine.has_pip:
        command = [python, "-m", "pip", "install"]
    elif machine.has_uv:
        command = ["uv", "pip", "install", "--python", python]
    else:
        command = ["pip", "--python", python, "install"]
    return shlex.join([*command, *arguments])


def install_from(machine: Machine, links: str, *requirements: str, again: bool) -> str:
    # --no-index also sets aside the indexes in pip's configuration, where anyone may own our names.
    options = ["--no-index", "--no-deps", *["--force-reinstall"] * again, "--find-links", links]
    return pip_install(machine, *options, *requirements)


def installer_toolkits(machine: Machine, catalog: Catalog) -> list[DeviceCode]:
    """The toolkits that scripts/install can fetch, and that serve the machine's GPUs."""
    codes = (wheel.code for wheel in catalog.bases + catalog.pairs if wheel.serves_gpus(machine))
    return [
        code
        for code in dict.fromkeys(codes)
        if major_minor(code.cuda or "0.0") >= _FIRST_CUDA_OF_CONDA_FORGE
    ]


def install_steps(
    wheel: Wheel,
    machine: Machine,
    catalog: Catalog,
    *,
    again: bool = False,
    with_base: bool = False,
) -> tuple[str, ...]:
    if not catalog.links and installer_toolkits(machine, catalog):
        # Unlike the factory, it needs no container.
        step = f"{_IN_THE_SOURCES}, run scripts/install {shlex.quote(machine.executable)}"
        is_login_node = machine.torch and machine.torch.cuda and not machine.gpus
        return (step, _WITH_THE_GPUS) if is_login_node else (step,)
    names = ["fusedopt", wheel.name] if with_base else [wheel.name]
    requirements = [f"{name}=={machine.fusedopt}" for name in names]
    install = install_from(machine, catalog.links or "wheelhouse", *requirements, again=again)
    if catalog.links:
        return (install,)
    # What is left is CUDA 11.8, which is built for x86-64 alone.
    build = f"scripts/build-wheels {wheel.name.removeprefix('fusedopt-')} --python {machine.python}"
    return f"on any machine with podman or Docker, {_IN_THE_SOURCES}, run {build}", install


def source_build_step(machine: Machine) -> str:
    archs = ";".join(sorted({gpu.arch.removeprefix("sm_") for gpu in machine.gpus}))
    settings = f'FUSEDOPT_CUDA=ON FUSEDOPT_CUDA_ARCHS="{archs}" ' if archs else ""
    return f"{_IN_THE_SOURCES}, run {settings}{pip_install(machine, '--no-deps', '.')}"
