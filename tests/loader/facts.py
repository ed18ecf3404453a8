"""Machines and backends for the tests of the pure functions."""

from dataclasses import replace

from fusedopt._loader.backends import Backend
from fusedopt._loader.device_code import DeviceCode
from fusedopt._loader.machine import Gpu, Machine, TorchBuild

SUFFIX = ".cpython-311-x86_64-linux-gnu.so"
# The source of a made-up backend that loads
WORKING = "cpu_isa = best_cpu_isa = lambda: 'avx2'\nprobe_gpu = lambda index: None"

KEPLER = Gpu(0, "Tesla K80", (3, 7))
PASCAL = Gpu(0, "GTX 1080 Ti", (6, 1))
VOLTA = Gpu(0, "V100", (7, 0))
AMPERE = Gpu(0, "A100", (8, 0))
HOPPER = Gpu(0, "H100", (9, 0))
BLACKWELL = Gpu(0, "RTX 5090", (12, 0))

PASCAL_TO_HOPPER = ("sm_61", "sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90")
TURING_TO_BLACKWELL = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")

BASE = Backend(
    name="portable",
    binding="portable",
    module="fusedopt._portable",
    version="1.0",
    code=DeviceCode("12.9", (*PASCAL_TO_HOPPER, "sm_100", "sm_120"), ("compute_120",)),
    extension_suffixes=(SUFFIX,),
)


def pair(cuda="11.8", torch="2.1.0", cxx11_abi=False, **changes):
    """The two backends of a pair wheel."""
    name = f"cu{cuda}-torch{torch.rpartition('.')[0]}".replace(".", "")
    package = f"fusedopt_{name.replace('-', '_')}"
    common = replace(BASE, code=DeviceCode(cuda, PASCAL_TO_HOPPER, ("compute_90",)), **changes)
    linked = {"binding": "linked", "torch": torch, "cxx11_abi": cxx11_abi}
    return [
        replace(common, name=f"{name}-portable", module=f"{package}._portable"),
        replace(common, name=f"{name}-linked", module=f"{package}._linked", **linked),
    ]


def torch_build(version="2.1.2+cu118", cxx11_abi=False, cuda="11.8", archs=PASCAL_TO_HOPPER):
    return TorchBuild(version, cxx11_abi, cuda, archs=archs)


def machine(*gpus, **changes):
    plain = Machine("1.0", "3.11", (SUFFIX, ".so"), "x86_64", "2.36", torch_build(), "13.2", gpus)
    return replace(plain, **changes)


def torch_of(wheel):
    """The build that a pair is for. It lists no archs, so it is taken to run on any GPU."""
    version = f"{wheel.torch}.1+cu{wheel.cuda.replace('.', '')}"
    return torch_build(version, wheel.cxx11_abi, wheel.cuda, archs=())
