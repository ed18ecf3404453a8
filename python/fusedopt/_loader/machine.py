"""The facts about a machine that decide which backends can run on it."""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import os
import platform
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass

Version = tuple[int, int]

# PyTorch's own wheels always name their variant. Conda, distribution and vendor builds have no
# local tag or another one; nightlies and source builds are pre-releases.
_OFFICIAL_RELEASE = re.compile(r"\d+\.\d+\.\d+\+(cpu|cu\d+)(\.[a-z0-9.]+)?")

_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_CUDA_ERROR_NO_DEVICE = 100

# The GPUs of Jetson and DRIVE boards. CUDA 13 renumbered Thor from 10.1 to 11.0.
TEGRA = frozenset({(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)})


def major_minor(version: str) -> Version:
    """Returns (2, 10) for "2.10.1+cu128"."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})(?!\d)", version)
    if match is None:
        raise ValueError(f"{version[:40]!r} is not a version")
    return int(match[1]), int(match[2])


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cxx11_abi: bool
    cuda: str | None = None
    rocm: str | None = None
    archs: tuple[str, ...] = ()
    ptx: tuple[str, ...] = ()

    @property
    def official(self) -> bool:
        """Whether this is one of PyTorch's own release wheels, whose binary interface is known."""
        return _OFFICIAL_RELEASE.fullmatch(self.version) is not None


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: Version

    @property
    def arch(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}"

    @property
    def is_tegra(self) -> bool:
        return self.capability in TEGRA

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.arch})"


@dataclass(frozen=True)
class Driver:
    cuda: str  # The newest CUDA that it supports.
    gpus: tuple[Gpu, ...] = ()
    error: str | None = None  # Why it did not start.


@dataclass(frozen=True)
class Machine:
    """An environment, with those of its GPUs that have to be served."""

    fusedopt: str
    python: str
    extension_suffixes: tuple[str, ...]
    processor: str
    glibc: str | None
    torch: TorchBuild | None
    driver_cuda: str | None = None
    gpus: tuple[Gpu, ...] = ()
    ptx_jit: bool = True
    broken_torch: str | None = None  # The version of one that is installed and does not import.
    system: str = "Linux"
    executable: str = "python"
    has_pip: bool = True  # The environments that uv makes have none.
    has_uv: bool = False


def read_machine(
    torch: TorchBuild | None, driver_cuda: str | None = None, gpus: tuple[Gpu, ...] = ()
) -> Machine:
    from fusedopt import __version__

    libc, libc_version = platform.libc_ver()
    threading_tag = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    jit_switches = ("CUDA_DISABLE_PTX_JIT", "CUDA_DISABLE_JIT")
    return Machine(
        fusedopt=__version__,
        python=dotted(sys.version_info[:2]) + threading_tag,
        extension_suffixes=tuple(importlib.machinery.EXTENSION_SUFFIXES),
        processor=platform.machine(),
        glibc=libc_version if libc == "glibc" else None,
        torch=torch,
        driver_cuda=driver_cuda,
        gpus=gpus,
        ptx_jit=all(os.environ.get(switch) != "1" for switch in jit_switches),
        system={"Darwin": "macOS"}.get(platform.system(), platform.system()),
        # In a bundle, sys.executable is the application.
        executable="python" if getattr(sys, "frozen", False) else sys.executable or "python",
        has_pip="pip" in sys.modules or importlib.util.find_spec("pip") is not None,
        has_uv=shutil.which("uv") is not None,
    )


def read_torch(with_archs: bool) -> TorchBuild:
    """Imports torch and describes it, without touching the driver.

    Once asked for its archs, torch refuses to start CUDA in any process forked from this one.
    """
    import torch

    # Unlike torch.cuda.get_arch_list(), this answers when torch cannot use the GPU.
    get_arch_flags = getattr(torch._C, "_cuda_getArchFlags", None)
    targets = (get_arch_flags() or "").split() if with_archs and get_arch_flags else []
    return TorchBuild(
        version=str(torch.__version__),
        cxx11_abi=bool(torch._C._GLIBCXX_USE_CXX11_ABI),
        cuda=torch.version.cuda,
        rocm=torch.version.hip,
        archs=tuple(target for target in targets if target.startswith("sm_")),
        ptx=tuple(target for target in targets if target.startswith("compute_")),
    )


def read_driver() -> Driver | None:
    """Asks NVIDIA's driver, which knows the GPUs even where torch cannot use them.

    It numbers them as torch does. Returns None where no driver is installed.
    """
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None  # The toolkit's link-time stub.
    cuda = dotted((version.value // 1000, version.value % 1000 // 10))

    status = library.cuInit(0)
    if status == _CUDA_ERROR_NO_DEVICE:
        return Driver(cuda)
    count = ctypes.c_int()
    status = status or library.cuDeviceGetCount(ctypes.byref(count))
    if status != 0:
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        return Driver(cuda, error=f"{(text.value or b'unknown').decode()} (CUDA error {status})")
    return Driver(cuda, tuple(_read_gpu(library, index) for index in range(count.value)))


def _read_gpu(library: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    library.cuDeviceGet(ctypes.byref(device), index)
    library.cuDeviceGetName(name, len(name), device)
    library.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    library.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    return Gpu(index, name.value.decode(errors="replace"), (major.value, minor.value))
