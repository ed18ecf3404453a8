"""What happens under a DeepSpeed that differs from the known ones."""

import shutil
from pathlib import Path

import pytest

from fusedopt.deepspeed._contracts import CONTRACTS, NEWEST
from fusedopt.deepspeed._recognition import caller_file, contracts_of, objection
from with_deepspeed.releases.reading import faults_of

BY_OP = {contract.op: contract for contract in CONTRACTS}
# In each op's caller, and in its kernel.
CHANGES = {
    "fused_adam": [("beta1, beta2, group['eps']", "beta2, beta1, group['eps']"), ("+ epsilon", "")],
    "cpu_adam": [("p.data, p.grad.data", "p.grad.data, p.data"), ("+ _eps", "")],
    "fused_lamb": [("max_coeff, min_coeff,", "min_coeff, max_coeff,"), ("/ grad_scale", "")],
    "fused_lion": [("[g_32, p_32, m_32]", "[p_32, g_32, m_32]"), ("c > 0", "c >= 0")],
    "cpu_lion": [("beta1, beta2,", "beta2, beta1,"), ("* after_decay", "")],
    "cpu_adagrad": [("group['lr'], group['eps']", "group['eps'], group['lr']"), ("+ _eps", "")],
    "async_io": [("(buffer, path", "(path, buffer"), ('"file_offset"_a', '"length"_a')],
}


@pytest.fixture
def installed(ops):
    return Path(ops.__file__).parents[1]


@pytest.fixture
def version(ops):
    import deepspeed

    return deepspeed.__version__


def files_of(contract, package):
    return caller_file(contract, package), package / "ops" / "csrc" / contract.kernel_file


def change(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.fixture(params=CHANGES)
def contract(request, installed, version):
    if BY_OP[request.param] not in contracts_of(installed, version):
        pytest.skip(f"this DeepSpeed has no {request.param}")
    return BY_OP[request.param]


@pytest.fixture
def package(tmp_path, installed, contract):
    for source, copy in zip(files_of(contract, installed), files_of(contract, tmp_path)):
        copy.parent.mkdir(parents=True)
        if source.exists():  # Old releases keep cpu_adam's kernel elsewhere.
            shutil.copy(source, copy)
    return tmp_path


def test_the_installed_release_is_known(installed, version):
    """For a new release, the faults show the digests to add."""
    contracts = contracts_of(installed, version)
    assert len(contracts) >= 5
    assert [(c.op, fault) for c in contracts for fault in faults_of(c, installed, version)] == []


def test_other_arguments_are_refused_whatever_the_version(contract, package, version):
    change(files_of(contract, package)[0], *CHANGES[contract.op][0])
    assert "calls it in a way" in objection(contract, package, version)
    assert any(" takes " in fault for fault in faults_of(contract, package, version))


def test_a_later_release_is_served_until_its_arithmetic_changes(contract, package, version):
    if version != NEWEST:
        pytest.skip("later releases are compared with the newest")
    kernel = files_of(contract, package)[1]
    change(kernel, ";\n", ";  // A remark.\n\n")
    assert objection(contract, package, "0.100.0+abc123") is None
    change(kernel, *CHANGES[contract.op][1])
    assert "kernel is not that of a known release" in objection(contract, package, "0.100.0")
    kernel.unlink()
    assert "cannot be read" in objection(contract, package, "0.100.0")


@pytest.mark.slow
def test_an_unknown_op_is_explained_and_an_unknown_step_is_kept(hooked, installed):
    package = hooked.folder / "deepspeed"
    shutil.copytree(installed, package)
    change(files_of(BY_OP["fused_adam"], package)[0], *CHANGES["fused_adam"][0])
    change(files_of(BY_OP["fused_lamb"], package)[0], "state['step'] += 1", "state['step'] += 2")
    program = """
import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lamb import FusedLamb

torch.cuda.IntTensor = torch.IntTensor  # Old releases make one in FusedAdam.
param = torch.ones(3)
param.grad = torch.ones(3)
lamb = FusedLamb([param])
lamb.step(), lamb.step()
print("count", lamb.state[param]["step"])
FusedAdam([param])
print("constructed")
"""
    output = hooked.run("-c", program, check=False).stdout
    assert "fusedopt: serving cpu_adam, fused_lamb, " in output
    assert "count 4" in output
    assert "RuntimeError: DeepSpeed could not build fused_adam. fusedopt does not serve" in output
    assert "fused_adam: not recognized" in hooked.hook("status").stdout
    assert "constructed" in hooked.run("-c", program, FUSEDOPT_DEEPSPEED="force").stdout
    assert "fused_adam: served by force" in hooked.hook("status", FUSEDOPT_DEEPSPEED="force").stdout
