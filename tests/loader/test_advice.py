"""Advice from the real wheels.json."""

import re
from dataclasses import replace

import pytest

from fusedopt._loader.advice import advise, fix_for, torch_obstacle
from fusedopt._loader.catalog import read_catalog
from fusedopt._loader.choice import choose
from fusedopt._loader.device_code import DeviceCode
from fusedopt._loader.machine import Gpu
from loader.facts import (
    AMPERE,
    BASE,
    BLACKWELL,
    HOPPER,
    KEPLER,
    PASCAL,
    TURING_TO_BLACKWELL,
    VOLTA,
    machine,
    pair,
    torch_build,
    torch_of,
)

LINKS = "https://example.org/wheels/"
CATALOG = replace(read_catalog(), links=LINKS)
UNPUBLISHED = replace(CATALOG, links=None)
TORCH_2_11 = torch_build("2.11.0+cu130", True, "13.0", TURING_TO_BLACKWELL)
CONDA = torch_build("2.1.2.post300", cxx11_abi=True)
PIP = "python -m pip install --no-index --no-deps"


@pytest.mark.parametrize(
    "wheel", CATALOG.pairs, ids=lambda wheel: f"{wheel.name}-{wheel.processor}"
)
def test_each_pair_is_named_for_its_own_torch(wheel):
    here = machine(
        AMPERE, torch=torch_of(wheel), python=wheel.pythons[0], processor=wheel.processor
    )
    assert advise(here, CATALOG).steps == (f"{PIP} --find-links {LINKS} {wheel.name}==1.0",)


@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
def test_while_nothing_is_published_the_installer_is_named(processor):
    here = machine(HOPPER, torch=TORCH_2_11, processor=processor, executable="/my env/python")
    (step,) = advise(here, UNPUBLISHED).steps
    assert step.endswith("source tree, run scripts/install '/my env/python'")


def test_on_a_login_node_the_installer_is_told_of_the_gpus():
    install, options = advise(machine(torch=TORCH_2_11), UNPUBLISHED).steps
    assert "scripts/install" in install
    assert "add --cuda and --gpu" in options


def test_a_driver_that_is_too_old_for_the_installer_gets_a_wheel_from_the_factory():
    first, second = advise(machine(AMPERE, driver_cuda="11.4"), UNPUBLISHED).steps
    assert first.endswith("source tree, run scripts/build-wheels cu118-torch21 --python 3.11")
    assert second == f"{PIP} --find-links wheelhouse fusedopt-cu118-torch21==1.0"


@pytest.mark.parametrize(
    ("has_pip", "has_uv", "start"),
    [
        (True, True, "'/my env/python' -m pip install --"),
        (False, True, "uv pip install --python '/my env/python' --"),
        (False, False, "pip --python '/my env/python' install --"),
    ],
)
def test_a_command_installs_into_the_python_that_printed_it(has_pip, has_uv, start):
    here = machine(executable="/my env/python", has_pip=has_pip, has_uv=has_uv)
    assert advise(here, CATALOG).steps[0].startswith(start)
    assert f"run {start}" in advise(replace(here, glibc=None), CATALOG).steps[0]


@pytest.mark.parametrize(
    ("gpus", "wheel"),
    [((BLACKWELL,), "fusedopt"), ((), "fusedopt"), ((HOPPER,), "fusedopt-cu126-torch214")],
)
def test_a_build_without_a_pair_borrows_only_one_that_has_its_gpus(gpus, wheel):
    torch = torch_build("2.14.0+cu129", True, "12.9", TURING_TO_BLACKWELL)
    assert advise(machine(*gpus, torch=torch, driver_cuda="12.9"), CATALOG).wheel == wheel


def jetson(capability, driver, torch):
    gpu = Gpu(0, "Jetson", capability)
    return machine(gpu, torch=torch, driver_cuda=driver, processor="aarch64")


@pytest.mark.parametrize("capability", [(6, 2), (7, 2), (8, 7), (10, 1)])
@pytest.mark.parametrize("cuda", ["12.6", None])
def test_tegra_before_cuda_13_is_sent_to_jetpacks_nvcc(capability, cuda):
    here = jetson(capability, "12.8", torch_build("2.5.0a0+nv24.08", True, cuda, ()))
    advice = advise(here, CATALOG)
    assert advice.wheel is None
    assert "JetPack's own nvcc" in advice.steps[-1]
    assert f'FUSEDOPT_CUDA_ARCHS="{capability[0]}{capability[1]}"' in advice.steps[-1]


@pytest.mark.parametrize(
    ("capability", "wheel"),
    [((8, 7), "fusedopt-cu132-torch212"), ((11, 0), "fusedopt-cu130-torch212")],
)
def test_tegra_with_cuda_13_gets_a_wheel_and_keeps_its_torch(capability, wheel):
    here = jetson(capability, "13.2", torch_build("2.12.0+cu130", True, "13.0", ("sm_80",)))
    assert torch_obstacle(here) is None
    assert advise(here, CATALOG).wheel == wheel


def test_thor_with_a_cpu_torch_lacks_only_a_torch():
    here = jetson((11, 0), "13.0", torch_build("2.9.0+cpu", True, None, ()))
    (step,) = advise(here, CATALOG).steps
    assert step.startswith("install a build of torch")


@pytest.mark.parametrize(
    ("arch", "capability", "runs"),
    [("sm_80", (8, 7), False), ("sm_87", (8, 7), True), ("sm_87", (8, 9), False)],
)
def test_tegra_shares_no_machine_code_with_its_neighbours(arch, capability, runs):
    backend = replace(BASE, code=DeviceCode("12.6", (arch,)))
    assert bool(choose([backend], machine(Gpu(0, "GPU", capability))).backend) == runs


def test_cpu_torch_gets_the_default_pair():
    torch = torch_build("2.1.2+cpu", cuda=None, archs=())
    assert advise(machine(torch=torch), CATALOG).wheel == "fusedopt-cu121-torch21"


@pytest.mark.parametrize(
    "torch",
    [CONDA, torch_build("2.11.0.dev20260101+cu130", True), torch_build("2.99.0+cu130", True)],
)
def test_torch_without_a_pair_gets_the_base_wheel(torch):
    advice = advise(machine(HOPPER, torch=torch), CATALOG)
    assert (advice.wheel, advice.linked) == ("fusedopt", False)


def test_pair_is_not_named_where_glibc_is_too_old_for_it():
    assert advise(machine(torch=TORCH_2_11, glibc="2.26"), CATALOG).wheel == "fusedopt"


def test_old_driver_gets_a_cu118_wheel_that_leaves_torch_alone():
    (step,) = advise(machine(AMPERE, torch=CONDA, driver_cuda="11.4"), CATALOG).steps
    assert re.fullmatch(rf"{PIP} .* fusedopt-cu11\d-torch\d+==1.0", step)


def test_installed_wheel_is_reinstalled():
    (step,) = advise(machine(), CATALOG, installed=pair(version="0.9")).steps
    assert step == f"{PIP} --force-reinstall --find-links {LINKS} fusedopt-cu118-torch21==1.0"


@pytest.mark.parametrize(("gpu", "driver"), [(PASCAL, "13.0"), (VOLTA, "13.0"), (HOPPER, "12.4")])
def test_torch_that_cannot_use_the_gpu_is_replaced_first(gpu, driver):
    here = machine(gpu, torch=TORCH_2_11, driver_cuda=driver)
    assert "torch 2.11.0+cu130 cannot use the GPU" in torch_obstacle(here)
    first, second = advise(here, CATALOG).steps
    cuda = "12.9" if gpu == HOPPER else "12.6"
    assert first.startswith(f"install torch 2.11 for CUDA {cuda} as")
    assert second.endswith(f" fusedopt==1.0 fusedopt-cu{cuda.replace('.', '')}-torch211==1.0")


def test_build_that_needs_another_python_is_named_with_it():
    torch = torch_build("2.16.0+cu132", True, "13.2", TURING_TO_BLACKWELL)
    (step,) = advise(machine(PASCAL, torch=torch, python="3.15"), CATALOG).steps
    assert step.endswith("such as 2.14 with CUDA 12.6 on Python 3.14")


def test_cpu_torch_beside_a_gpu_is_replaced_by_the_same_release():
    torch = torch_build("2.11.0+cpu", True, None, ())
    assert advise(machine(HOPPER, torch=torch), CATALOG).wheel == "fusedopt-cu130-torch211"


def test_torch_for_cuda_11_7_is_not_offered_for_a_gpu_that_only_its_pair_has_code_for():
    torch = torch_build("1.13.1+cu117", cuda="11.7", archs=("sm_80", "sm_86"))
    advice = advise(machine(HOPPER, torch=torch, python="3.9", driver_cuda="11.8"), CATALOG)
    assert advice.wheel == "fusedopt-cu118-torch27"


def test_gpu_newer_than_torch_gets_a_newer_torch():
    name = advise(machine(BLACKWELL), CATALOG).wheel
    assert "sm_120" in next(wheel for wheel in CATALOG.pairs if wheel.name == name).code.archs


def test_torch_that_lists_no_archs_is_not_blamed_for_them():
    assert torch_obstacle(machine(HOPPER, torch=torch_build(archs=()))) is None


@pytest.mark.parametrize(
    ("here", "step"),
    [
        (machine(KEPLER, torch=torch_build(archs=("sm_37",))), 'FUSEDOPT_CUDA_ARCHS="37"'),
        (machine(processor="ppc64le"), "source tree"),
        (machine(system="Windows"), "use torch.optim here, or install fusedopt under WSL 2"),
        (machine(system="macOS", processor="arm64"), "use torch.optim here"),
        (machine(glibc=None), "source tree"),
        (machine(python="3.13t"), "source tree"),
        (machine(VOLTA, driver_cuda="10.2"), "update the NVIDIA driver"),
    ],
)
def test_machine_that_no_wheel_suits(here, step):
    advice = advise(here, CATALOG)
    assert advice.wheel is None
    assert step in advice.steps[-1]


@pytest.mark.parametrize(
    ("driver", "wheel", "step"),
    [
        ("12.0", "fusedopt", "fusedopt==1.0"),
        ("11.2", "fusedopt-cu11", "--no-deps"),
        ("10.2", "None", "serves only the CPU"),
    ],
)
def test_a_torch_that_only_the_hook_serves_is_kept(driver, wheel, step):
    torch = torch_build("1.9.1+cu102", cuda="10.2", archs=("sm_60", "sm_70"))
    advice = advise(machine(VOLTA, torch=torch, python="3.9", driver_cuda=driver), CATALOG)
    assert str(advice.wheel).startswith(wheel)
    assert [step in each for each in advice.steps] == [True]
    assert not advice.linked


def test_fix_for_a_misspelt_name_lists_the_usable_ones():
    choice = choose([BASE], machine(), forced="protable")
    assert fix_for(choice, machine(), CATALOG, "protable") == (
        "unset FUSEDOPT_BACKEND, or set it to one of: portable",
    )
