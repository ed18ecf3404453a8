"""Provisions compilers and build tools, and says where a container finds them.

Everything is mounted at a fixed path, so the same steps serve any image, and nothing in a wheel
depends on where the cache is.
"""

import os
import platform
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from ci.host import conda, packages
from ci.host.cache import Cache
from ci.host.engine import Mounts
from ci.host.log import Log
from ci.host.workshop import Workshop
from ci.matrix import X86_64, Processor, Toolkit

GCC = "/opt/fusedopt/gcc"
CUDA = "/opt/fusedopt/cuda"
TOOLS = "/opt/fusedopt/tools"
PYTHON_TOOLS = "/opt/fusedopt/python-tools"

# Our own cache keeps what is needed. In pip's, a few torches would fill a hosted runner's disk.
PIP_ARGUMENTS = ("-m", "pip", "--disable-pip-version-check", "--no-input", "--no-cache-dir")
PIP = (sys.executable, *PIP_ARGUMENTS)
TOOL_PINS = ("ccache ==4.14", *packages.BUILD_TOOLS, "patchelf ==0.19.2")

_PYTHON_TOOL_PINS = Path(__file__).with_name("build-requirements.txt")
_DEBIAN_SCRIPT = Path(__file__).with_name("debian_cuda.sh").read_text()
_CUOBJDUMP_FOR_DEBIAN = "12.1"
_DEBIAN_IMAGE = "debian:bookworm-slim"


def host_tools(shop: Workshop, toolkit: Toolkit) -> Mounts:
    """gcc and the native build tools."""
    install = partial(conda.environment, shop.cache, shop.log)
    name = toolkit.processor.qualify(f"gcc-{toolkit.gcc}")
    gcc = packages.gcc(toolkit.processor, toolkit.gcc)
    return {
        GCC: install(name, *gcc, mounted_at=GCC, without=packages.GCC_RPATH_FILE),
        TOOLS: install("tools", *TOOL_PINS, mounted_at=TOOLS),
    }


def cmake_defines(processor: Processor) -> dict[str, str]:
    """Tells CMake about the compiler that host_tools() mounts."""
    defines = {"CMAKE_CXX_COMPILER": f"{GCC}/bin/{processor.triplet}-g++"}
    if not processor.is_native:
        defines |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": processor.name}
    return defines


def python_tool_pins(python: str) -> list[str]:
    lines = _PYTHON_TOOL_PINS.read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    return [
        f"{pin.name}{pin.specifier}"
        for pin in pins
        if not pin.marker or pin.marker.evaluate({"python_version": python})
    ]


def python_tools(cache: Cache, log: Log, python: str) -> Path:
    """The build backend, pybind11 and auditwheel, in a folder for PYTHONPATH."""
    pins = python_tool_pins(python)

    def fill(folder: Path) -> None:
        log.progress("installing the Python build tools")
        log.run(*PIP, "install", "--no-deps", "--no-compile", f"--target={folder}", *pins)

    return cache.entry("python-tools", pins, fill)


def pip_platform_options(processor: Processor) -> list[str]:
    """With these, pip fetches wheels that this machine could not run."""
    tags = (f"{tag}_{processor.name}" for tag in ("manylinux_2_28", "manylinux2014"))
    return ["--only-binary=:all:", *(f"--platform={tag}" for tag in tags)]


@contextmanager
def download_wheel(shop: Workshop, *arguments: str) -> Iterator[Path]:
    with shop.cache.scratch() as scratch:
        shop.log.run(*PIP, "download", "--no-deps", f"--dest={scratch}", *arguments)
        (wheel,) = scratch.glob("*.whl")
        yield wheel


def python(shop: Workshop, version: str) -> Path:
    return conda.environment(
        shop.cache, shop.log, f"python-{version}", f"python {version}.*", "pip"
    )


def cuda(shop: Workshop, toolkit: Toolkit) -> Path:
    name = f"cuda-{toolkit.cuda}"
    if toolkit.source == "debian":
        return shop.cache.entry(name, _DEBIAN_SCRIPT, lambda folder: _debian_cuda(shop, folder))
    specs = packages.cuda(toolkit.cuda)
    native = conda.environment(shop.cache, shop.log, name, *specs, mounted_at=CUDA)
    if toolkit.processor.is_native:
        return native
    fill = partial(_cross_cuda, shop, toolkit, native)
    return shop.cache.entry(toolkit.processor.qualify(name), native.name, fill)


def without_container(cache: Cache, log: Log, toolkit: Toolkit) -> Path:
    """nvcc, gcc, cuobjdump, CMake and Ninja in one folder, to run on this machine itself."""
    gcc = packages.gcc(toolkit.processor, toolkit.gcc)
    specs = (*packages.cuda(toolkit.cuda), "cuda-cuobjdump", *gcc, *TOOL_PINS)
    return conda.environment(cache, log, f"toolchain-{toolkit.cuda}", *specs)


def cuobjdump(cache: Cache, log: Log, toolkit: Toolkit) -> Path:
    """The toolkit's own where conda-forge has it: 13.2's rejects the sm_90 code of 12.1."""
    version = _CUOBJDUMP_FOR_DEBIAN if toolkit.source == "debian" else toolkit.cuda
    specs = (f"cuda-version {version}.*", "cuda-cuobjdump")
    return conda.environment(cache, log, f"cuobjdump-{version}", *specs) / "bin" / "cuobjdump"


def unpack_output(shop: Workshop, folder: Path, *command: str | Path) -> None:
    """Unpacks the tar file that `command` prints. Unlike a writable mount, that leaves the files
    owned by this user under every engine."""
    with shop.cache.scratch() as scratch:
        with (scratch / "output.tar").open("wb") as output:
            shop.log.run(*command, stdout=output)
        with tarfile.open(output.name) as archive:
            archive.extractall(folder, filter="data")


def _debian_cuda(shop: Workshop, folder: Path) -> None:
    shop.log.progress("fetching CUDA 11.8 from Debian (860 MB)")
    on_debian = platform.freedesktop_os_release().get("ID") == "debian"
    container = [] if on_debian else [shop.engine.name, "run", "--rm", _DEBIAN_IMAGE]
    unpack_output(shop, folder, *container, "sh", "-c", _DEBIAN_SCRIPT)


def _cross_cuda(shop: Workshop, toolkit: Toolkit, native: Path, folder: Path) -> None:
    """nvcc and its headers suit any processor. Only the runtime has to be the target's own."""
    # The mark of a finished entry is hidden, and must not come along.
    hidden = shutil.ignore_patterns(".*")
    shutil.copytree(native, folder, True, hidden, copy_function=os.link, dirs_exist_ok=True)
    target = folder / "targets" / toolkit.processor.nvcc
    (target / "lib").mkdir(parents=True)
    for shared in ("bin", "include", "nvvm"):
        (target / shared).symlink_to(f"../{X86_64.nvcc}/{shared}")

    shop.log.progress(f"fetching the CUDA {toolkit.cuda} runtime for {toolkit.processor.name}")
    project = "nvidia-cuda-runtime" + "-cu12" * (Version(toolkit.cuda).major == 12)
    options = pip_platform_options(toolkit.processor)
    with (
        download_wheel(shop, *options, f"{project}=={toolkit.cuda}.*") as wheel,
        zipfile.ZipFile(wheel) as archive,
    ):
        for member in map(Path, archive.namelist()):
            if member.match("lib/lib*"):
                (target / "lib" / member.name).write_bytes(archive.read(str(member)))
