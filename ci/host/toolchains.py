"""Provisions compilers and build tools, and says where a container finds them.

Everything is mounted at a fixed path, so the same steps serve any image, and nothing in a wheel
depends on where the cache is.
"""

import platform
import sys
import tarfile
from functools import partial
from pathlib import Path

from ci.host import conda
from ci.host.cache import Cache
from ci.host.engine import Mounts
from ci.host.log import Log
from ci.host.workshop import Workshop
from ci.matrix import Toolkit

GCC = "/opt/fusedopt/gcc"
CUDA = "/opt/fusedopt/cuda"
TOOLS = "/opt/fusedopt/tools"
PYTHON_TOOLS = "/opt/fusedopt/python-tools"
CXX = f"{GCC}/bin/x86_64-conda-linux-gnu-g++"

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input")
TOOL_PINS = ("ccache ==4.14", "cmake ==4.4.4", "ninja ==1.13.2", "patchelf ==0.19.2")
PYTHON_TOOL_PINS = Path(__file__).with_name("build-requirements.txt")

_DEBIAN_SCRIPT = Path(__file__).with_name("debian_cuda.sh").read_text()
_CUOBJDUMP_FOR_DEBIAN = "12.1"
_DEBIAN_IMAGE = "debian:bookworm-slim"


def host_tools(shop: Workshop, toolkit: Toolkit) -> Mounts:
    """gcc and the native build tools. gcc's own sysroot keeps its output within glibc 2.17."""
    install = partial(conda.environment, shop.cache, shop.log)
    gcc = (f"gxx_linux-64 {toolkit.gcc}.*", "sysroot_linux-64 2.17.*")
    return {
        # conda-forge's specs file would write gcc's own folder into every RPATH.
        GCC: install(f"gcc-{toolkit.gcc}", *gcc, mounted_at=GCC, without="lib/gcc/*/*/specs"),
        TOOLS: install("tools", *TOOL_PINS, mounted_at=TOOLS),
    }


def python_tools(shop: Workshop) -> Path:
    """The build backend, pybind11 and auditwheel, in one folder that serves every Python."""

    def fill(folder: Path) -> None:
        shop.log.progress("installing the Python build tools")
        options = ["--no-deps", "--no-compile", f"--target={folder}"]
        shop.log.run(*PIP, "install", *options, "--requirement", PYTHON_TOOL_PINS)

    return shop.cache.entry("python-tools", PYTHON_TOOL_PINS.read_text(), fill)


def python(shop: Workshop, version: str) -> Path:
    return conda.environment(
        shop.cache, shop.log, f"python-{version}", f"python {version}.*", "pip"
    )


def cuda(shop: Workshop, toolkit: Toolkit) -> Path:
    name = f"cuda-{toolkit.cuda}"
    if toolkit.source == "debian":
        return shop.cache.entry(name, _DEBIAN_SCRIPT, lambda folder: _debian_cuda(shop, folder))
    specs = (f"cuda-version {toolkit.cuda}.*", "cuda-nvcc-impl", "cuda-cudart-static")
    return conda.environment(shop.cache, shop.log, name, *specs, mounted_at=CUDA)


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
