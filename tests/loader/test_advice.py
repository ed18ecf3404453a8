"""Advice from the real wheels.json."""

import re
from itertools import product

import pytest

from fusedopt._loader.advice import advise, fix_for, torch_obstacle
from fusedopt._loader.catalog import read_catalog
from fusedopt._loader.choice import choose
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
)

CATALOG = read_catalog()
TORCH_2_11 = torch_build("2.11.0+cu130", True, "13.0", TURING_TO_BLACKWELL)
CONDA = torch_build("2.1.2.post300", cxx11_abi=True)


@pytest.mark.parametrize("wheel", CATALOG.pairs, ids=lambda wheel: wheel.name)
def test_each_pair_is_named_for_its_own_torch(wheel):
    version = f"{wheel.torch}.1+cu{wheel.cuda.replace('.', '')}"
    torch = torch_build(version, wheel.cxx11_abi, wheel.cuda)
    advice = advise(machine(HOPPER, torch=torch, python=wheel.pythons[0]), CATALOG)
    assert advice.steps == (f"pip install {wheel.name}==1.0",)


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
    assert re.fullmatch(r"pip install --no-deps fusedopt-cu118-torch\d+==1.0", step)


def test_installed_wheel_is_reinstalled():
    (step,) = advise(machine(), CATALOG, installed=pair(version="0.9")).steps
    assert step == "pip install --force-reinstall --no-deps fusedopt-cu118-torch21==1.0"


@pytest.mark.parametrize(("gpu", "driver"), [(PASCAL, "13.0"), (VOLTA, "13.0"), (HOPPER, "12.4")])
def test_torch_that_cannot_use_the_gpu_is_replaced_first(gpu, driver):
    here = machine(gpu, torch=TORCH_2_11, driver_cuda=driver)
    assert "torch 2.11.0+cu130 cannot use the GPU" in torch_obstacle(here)
    first, second = advise(here, CATALOG).steps
    assert '"torch==2.11.*"' in first
    assert "index for cu126" in first
    assert second == "pip install fusedopt-cu126-torch211==1.0"


def test_build_that_needs_another_python_is_named_with_it():
    torch = torch_build("2.16.0+cu132", True, "13.2", TURING_TO_BLACKWELL)
    (step,) = advise(machine(PASCAL, torch=torch, python="3.15"), CATALOG).steps
    assert step.endswith("such as 2.14 with CUDA 12.6 on Python 3.14")


def test_cpu_torch_beside_a_gpu_is_replaced_by_the_same_release():
    torch = torch_build("2.11.0+cpu", True, None, ())
    assert advise(machine(HOPPER, torch=torch), CATALOG).steps == (
        'pip install --force-reinstall "torch==2.11.*"',
        "pip install fusedopt-cu130-torch211==1.0",
    )


def test_gpu_newer_than_torch_gets_a_newer_torch():
    name = advise(machine(BLACKWELL), CATALOG).wheel
    assert "sm_120" in next(wheel for wheel in CATALOG.pairs if wheel.name == name).code.archs


def test_torch_that_lists_no_archs_is_not_blamed_for_them():
    assert torch_obstacle(machine(HOPPER, torch=torch_build(archs=()))) is None


@pytest.mark.parametrize(
    ("here", "step"),
    [
        (machine(KEPLER, torch=torch_build(archs=("sm_37",))), 'FUSEDOPT_CUDA_ARCHS="37"'),
        (machine(processor="aarch64"), "source tree"),
        (machine(glibc=None), "source tree"),
        (machine(python="3.13t"), "source tree"),
        (machine(VOLTA, driver_cuda="10.2"), "update the NVIDIA driver"),
    ],
)
def test_machine_that_no_wheel_suits(here, step):
    advice = advise(here, CATALOG)
    assert advice.wheel is None
    assert step in advice.steps[-1]


def test_named_wheel_is_in_the_catalog_and_runs_on_the_machine():
    wheels = {wheel.name: wheel for wheel in (CATALOG.base, *CATALOG.pairs)}
    for gpu, torch, driver, python in product(
        [KEPLER, PASCAL, VOLTA, HOPPER, BLACKWELL],
        [None, CONDA, TORCH_2_11, torch_build(), torch_build("1.13.1+cu117")],
        ["10.2", "11.4", "12.2", "13.0"],
        ["3.10", "3.14", "3.99"],
    ):
        here = machine(gpu, torch=torch, driver_cuda=driver, python=python)
        advice = advise(here, CATALOG)
        assert advice.steps
        assert set(re.findall(r"fusedopt-[\w-]+", " ".join(advice.steps))) <= {advice.wheel}
        if advice.wheel:
            assert python in wheels[advice.wheel].pythons
            assert wheels[advice.wheel].code.obstacle(here) is None


def test_fix_for_a_misspelt_name_lists_the_usable_ones():
    choice = choose([BASE], machine(), forced="protable")
    assert fix_for(choice, machine(), CATALOG, "protable") == (
        "unset FUSEDOPT_BACKEND, or set it to one of: portable",
    )
