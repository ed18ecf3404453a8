"""Fetches the toolchain, compiles with it, and installs the wheel."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from ci import ROOT, FactoryError
from ci.host import conda, packages
from ci.host.cache import Cache
from ci.host.log import Log
from ci.install.plan import Plan

GCC = "11.4"  # Every nvcc of the matrix accepts it.

# A cluster's modules set CXXFLAGS, CPATH, CUDA_HOME and more for other compilers than ours.
_INHERITED = ("HOME", "TMPDIR", "TERM", "CMAKE_BUILD_PARALLEL_LEVEL")
_PIP = ("-I", "-m", "pip", "--disable-pip-version-check", "--no-input")


@dataclass(frozen=True)
class Toolchain:
    gcc: Path
    nvcc: Path | None
    # Of the same minor version as the user's, which may have neither headers nor pip.
    python: Path
    env: dict[str, str]


def build_and_install(root: Path, log: Log, plan: Plan, torch: Path) -> None:
    cache = Cache(root)
    tools = _toolchain(cache, log, plan)
    with cache.scratch() as scratch:
        _compile_kernels(cache, log, plan, tools, scratch / "kernels")
        wheel = _build_wheel(log, plan, tools, torch, scratch)
        log.progress(f"installing {wheel.name}")
        options = ["--no-index", "--no-deps", "--force-reinstall"]
        log.run(tools.python, *_PIP, f"--python={sys.executable}", "install", *options, wheel)


def _toolchain(cache: Cache, log: Log, plan: Plan) -> Toolchain:
    system = replace(conda.OLDEST, processor=plan.processor)
    fetch = partial(conda.environment, cache, log, system=system)
    specs = (*packages.gcc(plan.processor, GCC), *packages.BUILD_TOOLS)
    gcc = fetch(f"gcc-{GCC}", *specs, without=packages.GCC_RPATH_FILE) / "bin"
    cuda = plan.code.cuda
    nvcc = fetch(f"nvcc-{cuda}", *packages.cuda(cuda)) / "bin" / "nvcc" if cuda else None
    specs = (f"python {plan.python}.*", "pip", "scikit-build-core >=0.11", "pybind11 >=3.0")
    python = fetch(f"builder-{plan.python}", *specs) / "bin" / "python"

    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    env |= {"PATH": f"{gcc}:{os.environ.get('PATH', os.defpath)}", "PIP_CONFIG_FILE": os.devnull}
    return Toolchain(gcc / f"{plan.processor.triplet}-g++", nvcc, python, env)


def _compile_kernels(cache: Cache, log: Log, plan: Plan, tools: Toolchain, prefix: Path) -> None:
    defines = {
        "CMAKE_CXX_COMPILER": tools.gcc,
        "FUSEDOPT_KERNELS_ONLY": "ON",
        "FUSEDOPT_CUDA": "ON" if tools.nvcc else "OFF",
    }
    if tools.nvcc:
        defines |= {
            "CMAKE_CUDA_COMPILER": tools.nvcc,
            "CMAKE_CUDA_HOST_COMPILER": tools.gcc,
            # CMake cannot learn this from nvcc if the path has a space.
            "CMAKE_LIBRARY_PATH": tools.nvcc.parents[1] / "lib",
            "FUSEDOPT_CUDA_ARCHS": ";".join(plan.code.archs) or "none",
            "FUSEDOPT_CUDA_PTX": ";".join(plan.code.ptx) or "none",
        }
    options = [f"-D{name}={value}" for name, value in defines.items()]
    # The folder stays, so that another run compiles only what is missing or has changed.
    folder = cache.entry("build", (str(ROOT), options), lambda _: None)
    cmake = partial(log.run, tools.gcc.with_name("cmake"), env=tools.env)
    log.progress("compiling the kernels")
    with FileLock(folder / ".lock"):
        if not (folder / "build.ninja").exists():
            # Afresh, because CMake remembers a check of a compiler that was interrupted.
            cmake("--fresh", "-S", ROOT, "-B", folder, "-G", "Ninja", *options)
        cmake("--build", folder, stdout=sys.stdout.buffer)
        cmake("--install", folder, "--prefix", prefix)


def _build_wheel(log: Log, plan: Plan, tools: Toolchain, torch: Path, scratch: Path) -> Path:
    def build(defines: dict[str, object]) -> Path:
        defines |= {"CMAKE_CXX_COMPILER": tools.gcc, "FUSEDOPT_KERNELS": scratch / "kernels"}
        options = [f"--config-settings=cmake.define.{key}={each}" for key, each in defines.items()]
        options += ["--verbose", "--no-index", "--no-deps", "--no-build-isolation"]
        options += ["--no-cache-dir", f"--wheel-dir={scratch}"]
        log.run(tools.python, *_PIP, "wheel", *options, ROOT, env=tools.env)
        (wheel,) = scratch.glob("*.whl")
        return wheel

    if plan.linked:
        log.progress("compiling the linked and the portable backend")
        abi = int(plan.torch.cxx11_abi)
        try:
            return build({"FUSEDOPT_TORCH": torch, "FUSEDOPT_TORCH_CXX11_ABI": abi})
        except FactoryError:
            # A vendor's or a nightly torch may lack its headers, or need a newer compiler.
            log.progress(
                f"that FAILED, and {log.path} says why. The portable backend gives the same "
                "results without the linked one, and is slower on many small tensors"
            )
    log.progress("compiling the portable backend")
    return build({})
