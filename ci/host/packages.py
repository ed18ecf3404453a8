"""What conda-forge calls the compilers and the build tools."""

from ci.processors import Processor

BUILD_TOOLS = ("cmake ==4.4.4", "ninja ==1.13.2")
# With this file, conda-forge's gcc writes its own folder into every RPATH.
GCC_RPATH_FILE = "lib/gcc/*/*/specs"


def gcc(target: Processor, version: str) -> tuple[str, ...]:
    """Its own sysroot keeps its output within glibc 2.17."""
    return f"gxx_{target.conda} {version}.*", f"sysroot_{target.conda} 2.17.*"


def cuda(version: str) -> tuple[str, ...]:
    return f"cuda-version {version}.*", "cuda-nvcc-impl", "cuda-cudart-static"
