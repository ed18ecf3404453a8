"""Compiles the kernels once per toolkit, into a static library that every wheel links."""

import shlex
from pathlib import Path

from ci.host import toolchains
from ci.host.engine import Container
from ci.host.images import BuildImages
from ci.host.workshop import Workshop
from ci.matrix import Toolkit
from ci.wheel.sources import Sources

_PROJECT = "/project"


def recipe(sources: Sources, toolkit: Toolkit) -> object:
    """Everything that decides the library's bytes. The image only lends a shell."""
    return sources.of_kernels, toolkit.cuda, toolkit.gcc, _script(toolkit), toolchains.TOOL_PINS


def library(shop: Workshop, images: BuildImages, sources: Sources, toolkit: Toolkit) -> Path:
    """Returns the library's install prefix."""

    def fill(folder: Path) -> None:
        mounts = {
            **toolchains.host_tools(shop, toolkit),
            toolchains.CUDA: toolchains.cuda(shop, toolkit),
        }
        image = images.image(shop, "2.17")
        shop.log.progress(f"compiling CUDA {toolkit.cuda} kernels: {' '.join(toolkit.arch_names)}")
        with shop.cache.scratch() as project:
            sources.of_kernels.write(project)
            run = shop.engine.run_command(Container(image, {**mounts, _PROJECT: project}), {})
            toolchains.unpack_output(shop, folder, *run, "sh", "-ec", _script(toolkit))

    return shop.cache.entry(f"kernels-{toolkit.label}", recipe(sources, toolkit), fill)


def _script(toolkit: Toolkit) -> str:
    host = toolchains.cmake_defines(toolkit.processor)
    defines = host | {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CUDA_COMPILER": f"{toolchains.CUDA}/bin/nvcc",
        "CMAKE_CUDA_HOST_COMPILER": host["CMAKE_CXX_COMPILER"],
        "FUSEDOPT_KERNELS_ONLY": "ON",
        "FUSEDOPT_CUDA": "ON",
        "FUSEDOPT_CUDA_ARCHS": ";".join(map(str, toolkit.archs)),
        "FUSEDOPT_CUDA_PTX": ";".join(map(str, toolkit.ptx)) or "none",
    }
    options = shlex.join(f"-D{name}={value}" for name, value in defines.items())
    return f"""
        PATH={toolchains.TOOLS}/bin:$PATH
        cmake -S {_PROJECT} -B /tmp/build -G Ninja {options} >&2
        cmake --build /tmp/build --verbose >&2
        cmake --install /tmp/build --prefix /tmp/kernels >&2
        tar -c -C /tmp/kernels .
    """
