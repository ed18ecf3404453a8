import pytest

from ci import FactoryError
from ci.matrix import AARCH64
from ci.trial import step
from ci.trial.step import TorchRequest


def info_about(pair, *, in_use, cxx11_abi):
    code = {"cuda": pair.toolkit.cuda, "ptx": pair.toolkit.ptx_names, "reason": "a reason"}
    return {
        "backend": {"name": pair.backends[in_use]},
        "torch": {"cxx11_abi": cxx11_abi},
        "backends": [
            {"name": name, "archs": pair.toolkit.arch_names, **code}
            for name in pair.backends.values()
        ],
    }


def test_each_torch_is_installed_once(shipped):
    requests = list(step.plan(shipped, shipped.wheels, None).values())
    changes = [
        now for before, now in zip([None, *requests], requests, strict=False) if now != before
    ]
    assert len(changes) == len(set(requests))


def test_fusedopt_shares_the_torch_of_a_chosen_pair(shipped):
    plan = step.plan(shipped, shipped.select(["cu118-torch27"], ["3.12"]), None)
    assert list(plan.values()) == [TorchRequest("2.7", "3.12", None)] * 2


def test_torchs_own_index_serves_the_builds_that_are_not_the_default(shipped):
    targets = shipped.select_exactly(["cu118-torch21-cp311", "cu121-torch21-cp311"])
    plan = step.plan(shipped, targets, "https://example.org/whl")
    assert [request.index for request in plan.values()] == ["https://example.org/whl/cu118", None]


def test_a_torch_is_fetched_for_its_own_cuda_and_not_the_toolkits(shipped):
    plan = step.plan(shipped, shipped.select_exactly(["cu116-torch113-cp39"]), "index")
    assert list(plan.values()) == [TorchRequest("1.13", "3.9", "index/cu116")]


def test_a_wheel_for_aarch64_meets_a_torch_for_aarch64(shipped):
    plan = step.plan(shipped, shipped.select(["fusedopt"], ["3.11"], AARCH64), None)
    assert list(plan.values()) == [TorchRequest("2.6", "3.11", None, AARCH64)]


def test_pypis_cuda_for_x86_64_says_nothing_of_aarch64(shipped):
    plan = step.plan(shipped, shipped.select_exactly(["cu128-torch29-cp311-aarch64"]), "index")
    assert list(plan.values()) == [TorchRequest("2.9", "3.11", "index/cu128", AARCH64)]


def test_info_must_report_the_archs_of_the_matrix(shipped):
    pair = shipped.find("cu118-torch21")
    info = info_about(pair, in_use="linked", cxx11_abi=False)
    assert step.check_info(pair, info, strict=True) == ["linked", "portable"]
    info["backends"][1]["archs"].pop()
    with pytest.raises(FactoryError, match="for cu118-torch21-portable, unlike the matrix"):
        step.check_info(pair, info, strict=True)


@pytest.mark.parametrize(
    ("label", "cxx11_abi", "strict"),
    [
        ("cu118-torch26", False, False),
        ("cu124-torch26", True, False),
        ("cu126-torch26", False, True),
    ],
)
def test_a_linked_backend_that_is_passed_over_fails(shipped, label, cxx11_abi, strict):
    pair = shipped.find(label)
    info = info_about(pair, in_use="portable", cxx11_abi=cxx11_abi)
    with pytest.raises(FactoryError, match=f"passed {label}-linked over: a reason"):
        step.check_info(pair, info, strict=strict)


def test_a_stand_in_with_the_other_abi_steps_the_portable_backend_alone(shipped):
    pair = shipped.find("cu126-torch26")
    info = info_about(pair, in_use="portable", cxx11_abi=False)
    assert step.check_info(pair, info, strict=False) == ["portable"]
