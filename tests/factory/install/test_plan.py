"""What scripts/install decides to build, and what it says where it cannot."""

import pytest

from ci import FactoryError
from ci.install.build import GCC
from ci.install.plan import Request, make_plan
from ci.matrix import nvcc
from fusedopt._loader.catalog import read_catalog
from fusedopt._loader.device_code import DeviceCode
from fusedopt._loader.machine import Driver, Gpu
from loader.facts import AMPERE, BLACKWELL, HOPPER, KEPLER, PASCAL, machine, torch_build

CATALOG = read_catalog()
CPU_TORCH = torch_build("2.11.0+cpu", True, None, ())
ORIN = Gpu(0, "Orin", (8, 7))


def cuda_torch(cuda):
    return torch_build(f"2.7.0+cu{cuda.replace('.', '')}", True, cuda, ())


def plan(driver=None, torch="12.6", processor="x86_64", **request):
    torch = cuda_torch(torch) if isinstance(torch, str) else torch
    return make_plan(machine(torch=torch, processor=processor), driver, CATALOG, Request(**request))


@pytest.mark.parametrize(
    ("driver", "torch", "code"),
    [
        (Driver("13.0", (HOPPER,)), "12.6", DeviceCode("12.6", ("sm_90",))),
        (Driver("12.2", (HOPPER, AMPERE)), "12.6", DeviceCode("12.1", ("sm_80", "sm_90"))),
        (Driver("13.0", (PASCAL,)), "11.8", DeviceCode("12.9", ("sm_61",))),
        (Driver("12.8", (BLACKWELL,)), "12.6", DeviceCode("12.8", ("sm_120",))),
        (Driver("13.0", (Gpu(0, "B300", (10, 3)),)), "13.0", DeviceCode("13.0", ("sm_100",))),
        (Driver("14.0", (Gpu(0, "", (13, 0)),)), "14.0", DeviceCode("13.2", (), ("compute_90",))),
    ],
)
def test_the_code_suits_the_driver_and_the_gpus(driver, torch, code):
    assert plan(driver, torch).code == code


def test_the_oldest_driver_for_cuda_12_gets_the_nearest_toolkit():
    assert plan(Driver("12.0", (HOPPER,)), "11.8").code == DeviceCode("12.1", ("sm_90",))


def test_a_login_node_builds_for_the_gpus_that_are_named_or_for_all():
    assert plan(cuda="12.4", capabilities=((9, 0),)).code == DeviceCode("12.4", ("sm_90",))
    assert plan(capabilities=((9, 0),)).code == DeviceCode("12.6", ("sm_90",))
    assert {"sm_60", "sm_90"} < set(plan(cuda="12.4").code.archs)


@pytest.mark.parametrize("driver", [None, Driver("12.4")])
def test_gpu_kernels_are_not_left_out_in_silence(driver):
    assert plan(driver).code.cuda is None
    assert "run this again with --cuda" in plan(driver).notes[0]


def test_a_cpu_torch_or_a_request_needs_no_nvcc():
    driver = Driver("10.2", (HOPPER,))
    for each in (plan(driver, CPU_TORCH), plan(driver, cpu_only=True)):
        assert (each.code.cuda, each.notes, each.linked) == (None, (), True)


@pytest.mark.parametrize("how", [{"driver": Driver("11.4", (AMPERE,))}, {"cuda": "11.4"}])
def test_a_driver_before_525_is_told_what_is_left(how):
    with pytest.raises(
        FactoryError, match=r"(?s)525 or later.*wheels cu118-torch27.* fusedopt==.*add --cpu"
    ):
        plan(torch="11.8", **how)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"driver": Driver("10.2", (PASCAL,))}, r"525 or later\.\nTo get the CPU kernels alone"),
        ({"driver": Driver("12.4", error="mismatch")}, "does not start: mismatch"),
        ({"driver": Driver("11.4", (KEPLER,))}, 'nvcc of your own.*FUSEDOPT_CUDA_ARCHS="37"'),
        ({"driver": Driver("12.6", (ORIN,)), "processor": "aarch64"}, "With JetPack's nvcc"),
        ({"processor": "ppc64le"}, "With a compiler of your own"),
        ({"torch": torch_build("1.2.0")}, "torch 1.2.0 is too old"),
        ({"torch": "11.8", "capabilities": ((8, 0),)}, "no driver is in sight. Add --cuda"),
        ({"torch": CPU_TORCH, "capabilities": ((9, 0),)}, "add --cuda as well"),
    ],
)
def test_what_cannot_be_built_is_refused_with_its_cause(how, message):
    with pytest.raises(FactoryError, match=message):
        plan(**how)


def test_orin_is_served_from_cuda_13_2():
    code = plan(Driver("13.2", (ORIN,)), "13.0", "aarch64").code
    assert code == DeviceCode("13.2", ("sm_87",))


def test_every_nvcc_accepts_the_installers_gcc(shipped):
    assert all(float(GCC) < nvcc.newest_gcc(each.cuda) + 1 for each in shipped.toolkits)
