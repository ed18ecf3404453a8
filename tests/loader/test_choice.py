from dataclasses import replace
from itertools import permutations

import pytest

from fusedopt._loader.choice import choose
from fusedopt._loader.device_code import DeviceCode
from fusedopt._loader.machine import Gpu, TorchBuild
from loader.facts import AMPERE, BASE, BLACKWELL, HOPPER, PASCAL, machine, pair, torch_build

LINKED = "cu118-torch21-linked"


def reasons(choice):
    return {verdict.backend.name: verdict.reason for verdict in choice.verdicts}


@pytest.mark.parametrize("version", ["2.1.0+cu118", "2.1.2+cu121", "2.1.2+cpu"])
def test_linked_backend_serves_every_release_of_its_minor(version):
    choice = choose([BASE, *pair()], machine(torch=torch_build(version)))
    assert reasons(choice) == {
        LINKED: None,
        "portable": f"{LINKED} is preferred",
        "cu118-torch21-portable": f"{LINKED} is preferred",
    }
    assert all(verdict.usable for verdict in choice.verdicts)


@pytest.mark.parametrize(
    ("torch", "reason"),
    [
        (torch_build("2.2.0+cu118"), "built for torch 2.1, and 2.2.0+cu118 is installed"),
        (torch_build("2.10.0+cu128"), "built for torch 2.1, and 2.10.0"),
        (torch_build("2.1.2.post300", cxx11_abi=True), "ABI 0, and torch 2.1.2.post300 has ABI 1"),
        (torch_build("2.1.2+cpu.cxx11.abi", cxx11_abi=True), "has ABI 1"),
        (torch_build("2.1.0"), "conda"),
        (torch_build("2.1.0.dev20230801+cu118"), "nightly"),
        (torch_build("2.1.0a0+32f93b1"), "vendor"),
        (torch_build("2.1.2+rocm5.6"), "PyTorch's own 2.1 wheels"),
    ],
)
def test_portable_backend_serves_any_other_torch(torch, reason):
    choice = choose([*pair(), BASE], machine(torch=torch))
    assert choice.backend == BASE
    assert reason in reasons(choice)[LINKED]


@pytest.mark.parametrize(
    ("built_for", "installed", "serves"),
    [
        ("2.9.0.dev20250801+cu128", "2.9.0.dev20250801+cu128", True),
        ("2.9.0.dev20250801+cu128", "2.9.0.dev20250802+cu128", False),
        ("2.9.0.dev20250801+cu128", "2.9.0+cu128", False),
        ("2.1.2.post300", "2.1.2.post300", True),
        ("2.9.0+cu128", "2.9.1+cpu", True),
    ],
)
def test_source_build_serves_the_torch_that_it_was_built_against(built_for, installed, serves):
    linked = replace(pair()[1], name="linked", module="fusedopt._linked", torch=built_for)
    choice = choose([BASE, linked], machine(torch=torch_build(installed)))
    assert choice.backend == (linked if serves else BASE)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"version": "0.9"}, "belongs to fusedopt 0.9, and 1.0 is installed"),
        ({"extension_suffixes": (".cpython-310-x86_64-linux-gnu.so",)}, "built for cpython-310"),
        ({"extension_suffixes": ()}, "is missing"),
        ({"defect": "unreadable"}, "unreadable"),
    ],
)
def test_stale_pair_wheel_is_passed_over(changes, reason):
    backends = pair(**changes)
    choice = choose([*backends, BASE], machine())
    assert choice.backend == BASE
    assert all(reason in reasons(choice)[backend.name] for backend in backends)


@pytest.mark.parametrize(
    ("torch", "reason"),
    [
        (None, "torch cannot be imported"),
        (torch_build("1.6.0+cu101"), "needs torch 1.7 or later"),
        (TorchBuild("2.8.0+rocm6.4", True, rocm="6.4"), "ROCm"),
    ],
)
def test_torch_that_rules_out_the_portable_backend(torch, reason):
    assert reason in reasons(choose([BASE], machine(HOPPER, torch=torch)))["portable"]


def test_rocm_torch_is_served_on_the_cpu():
    rocm = TorchBuild("2.8.0+rocm6.4", True, rocm="6.4")
    assert choose([BASE], machine(torch=rocm)).backend == BASE


@pytest.mark.parametrize("cuda", ["11.8", "12.1"])
def test_of_two_pair_wheels_that_of_torchs_cuda_serves_in_any_order(cuda):
    torch = torch_build(cuda=cuda)
    for backends in permutations([BASE, *pair("11.8"), *pair("12.1")]):
        chosen = choose(backends, machine(HOPPER, torch=torch)).backend
        assert (chosen.binding, chosen.code.cuda) == ("linked", cuda)


def test_old_driver_is_served_by_the_cu118_wheel_on_any_torch():
    old = machine(AMPERE, driver_cuda="11.4", torch=torch_build("2.7.0+cu118", cxx11_abi=True))
    choice = choose([BASE, *pair()], old)
    assert choice.backend.name == "cu118-torch21-portable"
    assert "CUDA 12.9 and the driver supports only CUDA 11.4" in reasons(choice)["portable"]


def test_machine_code_is_preferred_to_ptx():
    ptx_only = pair("11.8")[1]
    native = replace(pair("12.8")[1], code=BASE.code)
    assert choose([ptx_only, native], machine(BLACKWELL)).backend == native


def test_one_backend_has_to_serve_all_gpus():
    backend = replace(BASE, code=DeviceCode("12.9", ("sm_90",)))
    choice = choose([backend], machine(HOPPER, replace(PASCAL, index=1)))
    assert (
        "no machine code for GPU 1 (GTX 1080 Ti, sm_61), only sm_90" in reasons(choice)["portable"]
    )


@pytest.mark.parametrize(
    ("target", "capability", "runs"),
    [
        ("sm_80", (8, 6), True),
        ("sm_86", (8, 0), False),
        ("sm_61", (6, 0), False),
        ("sm_89", (9, 0), False),
        ("sm_100", (10, 3), True),
        ("sm_100", (12, 0), False),
        ("sm_100a", (10, 3), False),
        ("sm_90a", (9, 0), True),
        ("compute_61", (9, 0), True),
        ("compute_90", (12, 0), True),
        ("compute_90", (8, 9), False),
        ("compute_90a", (10, 0), False),
        ("compute_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
    ],
)
def test_which_code_runs_on_which_gpu(target, capability, runs):
    code = DeviceCode("12.9", **{"archs" if target.startswith("sm") else "ptx": (target,)})
    assert (code.obstacle(machine(Gpu(0, "GPU", capability))) is None) == runs


def test_machine_code_needs_the_drivers_major_version_and_ptx_its_minor_too():
    behind = machine(HOPPER, driver_cuda="12.2")
    assert DeviceCode("12.9", archs=("sm_90",)).obstacle(behind) is None
    assert "PTX is from CUDA 12.9" in DeviceCode("12.9", ptx=("compute_61",)).obstacle(behind)


def test_disabled_jit_rules_out_ptx_alone():
    no_jit = machine(HOPPER, ptx_jit=False)
    assert BASE.code.obstacle(no_jit) is None
    assert "CUDA_DISABLE_PTX_JIT" in DeviceCode("12.9", ptx=("compute_61",)).obstacle(no_jit)


def test_build_without_cuda_serves_the_cpu_alone():
    backend = replace(BASE, code=DeviceCode(None))
    assert choose([backend], machine()).backend == backend
    assert "without CUDA" in reasons(choose([backend], machine(HOPPER)))["portable"]


def test_forcing_picks_a_usable_backend():
    choice = choose([BASE, *pair()], machine(), forced="cu118-torch21-portable")
    assert choice.backend.name == "cu118-torch21-portable"
    assert "FUSEDOPT_BACKEND" in reasons(choice)[LINKED]


def test_forcing_never_admits_a_backend_that_would_crash():
    upgraded = machine(torch=torch_build("2.2.0+cu118"))
    assert choose([BASE, *pair()], upgraded, forced=LINKED).backend is None


def test_failure_moves_the_choice_on():
    choice = choose([BASE, *pair()], machine(), failures={LINKED: "undefined symbol"})
    assert choice.backend == BASE
    assert reasons(choice)[LINKED] == "undefined symbol"
