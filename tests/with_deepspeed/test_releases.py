"""What happens under a DeepSpeed that differs from the known ones."""

import shutil
from pathlib import Path

import pytest

from fusedopt.deepspeed import __main__ as command
from fusedopt.deepspeed._contracts import CONTRACTS, NEWEST
from fusedopt.deepspeed._recognition import caller_file, contracts_of, objection, version_key
from with_deepspeed.environment import before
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


def test_status_leaves_out_an_op_whose_partner_is_not_served(ops, monkeypatch, capsys):
    monkeypatch.setattr(command, "contracts_of", lambda *_: CONTRACTS)
    monkeypatch.setattr(command, "objection", lambda each, *_: each.op == "async_io" and "changed")
    command._show_ops()
    shown = capsys.readouterr().out
    assert "cpu_adam: served" in shown
    assert "pin_memory: not served; it goes with async_io" in shown


def files_of(contract, package):
    return caller_file(contract, package), package / "ops" / "csrc" / contract.kernel_file


def change(path, old, new):
    if before("0.9.0"):
        pytest.skip("this DeepSpeed breaks its lines elsewhere")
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
    assert len(contracts) >= 4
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


def later_copy(op, installed, version, folder):
    if version != NEWEST:
        pytest.skip("later releases are compared with the newest")
    contract = BY_OP[op]
    for name in filter(None, [contract.caller and caller_file(contract, Path()), kernel_of(op)]):
        (folder / name).parent.mkdir(parents=True)
        shutil.copy(installed / name, folder / name)
    return lambda: objection(contract, folder, "0.100.0")


def kernel_of(op):
    return Path("ops", "csrc", BY_OP[op].kernel_file)


OPENING = "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)\n{"
ADDITIONS = [
    'm.def("trim", &trim, "Trims (a file; see \\"man 2\\".", "path"_a);',
    "m.def(\"trim\", [](int fd) {\n    if (fd) { return ')'; }\n});",
    'py::class_<ring_t>(m, "ring").def(py::init<int>()).def("wait", &ring_t::wait, "seconds"_a);',
    '/* m.def("aio_read", &other); */',
]


@pytest.mark.parametrize("addition", ADDITIONS)
@pytest.mark.parametrize("op", ["async_io", "pin_memory", "utils"])
def test_a_later_binding_may_add_a_function(installed, version, tmp_path, op, addition):
    objects = later_copy(op, installed, version, tmp_path)
    change(tmp_path / kernel_of(op), OPENING, OPENING + addition)
    assert objects() is None


@pytest.mark.parametrize(
    ("op", "old", "new", "is_served"),
    [
        ("async_io", '.def("wait"', '.def("wait_one", &one).def("wait"', True),
        ("pin_memory", '.def("is_pinned"', '.def("size", &size).def("is_pinned"', True),
        ("async_io", "Wait for (ongoing)", "Wait for all", True),
        ("async_io", '.def("wait"', '.def("wait", &timed, "seconds"_a).def("wait"', False),
        ("async_io", '.def("wait"', '.def("wait_all"', False),
        ("async_io", '.def("get_alignment", &deepspeed_aio_handle_t::get_alignment)', "", False),
        ("async_io", '"queue_depth"_a', '"depth"_a', False),
        ("async_io", '"crc"_a = 0', '"crc"_a = 1', False),
        ("async_io", "num_bytes, crc, nullptr", "num_bytes, ~crc, nullptr", False),
        ("pin_memory", '"num_elem"_a', '"num_bytes"_a', False),
        ("utils", '"src_tensor"_a', '"src_tensor"_a, "copy"_a', False),
    ],
)
def test_a_later_binding_may_not_change_or_remove_one(
    installed, version, tmp_path, op, old, new, is_served
):
    objects = later_copy(op, installed, version, tmp_path)
    change(tmp_path / kernel_of(op), old, new)
    assert (objects() is None) == is_served


@pytest.mark.parametrize(
    ("op", "definition", "call"),
    [
        ("cpu_adam", "void Adam_Optimizer::Step_16", "self.ds_opt_adam.adam_update_sparse(p)"),
        ("fused_adam", "void multi_tensor_adam_cuda_8bit", "multi_tensor_applier(self.adam8, p)"),
    ],
)
def test_a_later_optimizer_may_add_a_function(installed, version, tmp_path, op, definition, call):
    objects = later_copy(op, installed, version, tmp_path)
    caller, kernel = files_of(BY_OP[op], tmp_path)
    kernel.write_text(f"{kernel.read_text()}\n{definition}()\n{{\n}}\n")
    caller.write_text(f"{caller.read_text()}\ndef more(self, p):\n    {call}\n")
    assert objects() is None


def test_a_later_optimizer_may_not_replace_one(installed, version, tmp_path):
    objects = later_copy("cpu_adam", installed, version, tmp_path)
    change(caller_file(BY_OP["cpu_adam"], tmp_path), ".adam_update(", ".adam_update_v2(")
    assert "calls it in a way" in objects()


def test_a_version_of_any_length_is_compared():
    assert version_key("0." + "9" * 5000) > version_key(NEWEST)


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
