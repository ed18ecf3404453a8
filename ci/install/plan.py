"""Decides what to build for a machine, before anything is fetched. Everything here is pure."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ci import FactoryError
from ci.processors import PROCESSORS, Processor
from fusedopt._loader.advice import advise, system_obstacle, torch_obstacle
from fusedopt._loader.catalog import Catalog
from fusedopt._loader.device_code import DeviceCode
from fusedopt._loader.installing import installer_toolkits, source_build_step
from fusedopt._loader.machine import Driver, Gpu, Machine, TorchBuild, Version, major_minor

_OR_CPU = "To get the CPU kernels alone, add --cpu"


@dataclass(frozen=True)
class Request:
    cpu_only: bool = False
    cuda: str | None = None  # the newest that the GPUs' driver supports
    capabilities: tuple[Version, ...] = ()


@dataclass(frozen=True)
class Plan:
    python: str
    processor: Processor
    torch: TorchBuild
    linked: bool
    code: DeviceCode
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        gpus = f"CUDA {self.code.cuda} for {', '.join(self.code.archs + self.code.ptx)}"
        kernels = gpus if self.code.cuda else "CPU kernels alone"
        return f"Python {self.python}, torch {self.torch.version}, {kernels}"


def make_plan(machine: Machine, driver: Driver | None, catalog: Catalog, request: Request) -> Plan:
    torch = machine.torch
    if reason := catalog.defect or system_obstacle(machine) or torch_obstacle(machine):
        raise FactoryError(reason)
    assert torch is not None
    if machine.processor not in PROCESSORS or not machine.glibc or machine.python.endswith("t"):
        raise FactoryError(
            "there is a toolchain for x86-64 and aarch64 with glibc, and none for free-threaded "
            f"Python. With a compiler of your own, {source_build_step(machine)}"
        )
    oldest_linked = min(major_minor(pair.torch) for pair in catalog.pairs)
    linked = major_minor(torch.version) >= oldest_linked
    plan = Plan(machine.python, PROCESSORS[machine.processor], torch, linked, DeviceCode(None))

    asked = bool(request.cuda or request.capabilities)
    if request.cpu_only or not (torch.cuda or asked):
        return plan
    if driver and driver.error and not asked:
        raise FactoryError(f"the NVIDIA driver does not start: {driver.error}. {_OR_CPU}")
    in_sight = driver if driver and driver.gpus else None
    if not (in_sight or asked):
        note = (
            "No GPU is in sight, so the GPU kernels are left out. For GPUs on other nodes, "
            "run this again with --cuda and --gpu; see --help."
        )
        return replace(plan, notes=(note,))

    named = tuple(Gpu(index, "from --gpu", each) for index, each in enumerate(request.capabilities))
    gpus = named or (in_sight.gpus if in_sight else ())
    driver_cuda = request.cuda or (in_sight.cuda if in_sight else torch.cuda)
    if driver_cuda is None:
        raise FactoryError("this torch has no CUDA and no GPU is in sight, so add --cuda as well")
    if not (request.cuda or in_sight) and major_minor(driver_cuda)[0] < 12:
        raise FactoryError(
            f"this torch has CUDA {driver_cuda}, for which there is no nvcc, and no driver is in "
            "sight. Add --cuda with the version that nvidia-smi shows beside those GPUs"
        )
    target = replace(machine, driver_cuda=driver_cuda, gpus=gpus)
    return replace(plan, code=_device_code(target, driver_cuda, catalog))


def _device_code(machine: Machine, driver_cuda: str, catalog: Catalog) -> DeviceCode:
    """The part of a released toolkit's code that the machine's GPUs take."""
    driver = major_minor(driver_cuda)

    def version(code: DeviceCode) -> Version:
        return major_minor(code.cuda or "0.0")

    def preference(code: DeviceCode) -> tuple[object, ...]:
        native = all(code.is_native_on(gpu) for gpu in machine.gpus)
        as_torch = machine.torch is not None and code.cuda == machine.torch.cuda
        # Of those that are newer than the driver, the nearest asks the least of it.
        within = version(code) <= driver
        nearness = version(code) if within else tuple(-part for part in version(code))
        return native, within, within and as_torch, nearness

    offered = [c for c in installer_toolkits(machine, catalog) if version(c)[0] <= driver[0]]
    if not offered:
        raise FactoryError(f"{_what_is_left(machine, driver_cuda, catalog)}\n{_OR_CPU}")
    code = max(offered, key=preference)
    if not machine.gpus:
        return code
    targets = {code.target_for(gpu) for gpu in machine.gpus}
    archs = tuple(arch for arch in code.archs if arch in targets)
    return DeviceCode(code.cuda, archs, code.ptx if None in targets else ())


def _what_is_left(machine: Machine, driver_cuda: str, catalog: Catalog) -> str:
    is_tegra = any(gpu.is_tegra for gpu in machine.gpus)
    if is_tegra or not installer_toolkits(replace(machine, driver_cuda=None), catalog):
        gpus = " and ".join(map(str, machine.gpus))
        nvcc = "JetPack's nvcc" if is_tegra else "an nvcc of your own"
        return f"no toolkit on offer serves {gpus}. With {nvcc}, {source_build_step(machine)}"
    if major_minor(driver_cuda)[0] >= 12:
        return f"the driver supports only CUDA {driver_cuda}, too old for these GPUs; update it"
    lines = [
        f"the driver supports only CUDA {driver_cuda}, and conda-forge's nvcc needs one for CUDA "
        "12. Have the driver updated to 525 or later."
    ]
    # The advice heeds the driver only where there is a GPU, and every toolkit has this one.
    with_gpu = replace(machine, gpus=machine.gpus or (Gpu(0, "any", (8, 0)),))
    if (advice := advise(with_gpu, catalog, with_base=True)).wheel:
        lines += ["Or keep it, and install a wheel that was built with CUDA 11.8:"]
        lines += [f"  {step}" for step in advice.steps]
    return "\n".join(lines)
