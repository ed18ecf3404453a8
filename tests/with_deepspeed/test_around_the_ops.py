"""What DeepSpeed reports of the ops, and what the user is told of a dropped optimizer."""

import re
import sys
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt.deepspeed import _builders
from with_deepspeed.environment import before


def report(environment, *command):
    """Each op's two columns in ds_report."""
    output = re.sub(r"\x1b\[\d+m", "", environment.run(*command).stdout)
    rows = re.findall(r"^(\w+) \.+ \[(\w+)\] \.+ \[(\w+)\]$", output, re.MULTILINE)
    return output, {op: tuple(columns) for op, *columns in rows}


@pytest.mark.usefixtures("_deepspeed_installed")
def test_ds_report_shows_what_is_served(hooked):
    output, table = report(hooked, "-m", "deepspeed.env_report")
    served = re.findall(r"(\w+): served", hooked.hook("status").stdout)
    assert f"fusedopt: serving {', '.join(served)} to DeepSpeed" in output or before("0.6.0")
    assert {"fused_adam", "cpu_adam"} <= table.keys()
    for op, columns in table.items():
        assert columns == ("YES", "OKAY") if op in served else columns[0] == "NO"


@pytest.mark.usefixtures("_deepspeed_installed")
@pytest.mark.parametrize(
    ("hip", "verdict"), [("6.4", "not served on AMD's GPUs"), (None, "served")]
)
def test_the_commands_know_a_rocm_torch_without_importing_it(environment, hip, verdict):
    (package := environment.folder / "torch").mkdir()  # That folder comes first on the path.
    (package / "__init__.py").write_text("raise ImportError('a library is missing')")
    (package / "version.py").write_text(f"hip = {hip!r}")
    for command in ("enable", "status"):
        output = environment.hook(command).stdout
        assert f"fused_adam: {verdict}" in output
        assert "cpu_adam: served" in output


def test_ops_that_were_built_for_another_accelerator_stay_unused(ops):
    info = sys.modules["deepspeed.git_version_info"]
    built = {"accelerator_name": "xpu", "installed_ops": {"quantizer": True, "cpu_adam": False}}
    with mock.patch.multiple(info, create=True, **built):
        _builders.list_as_installed(["cpu_adam"], "cuda")
        assert info.installed_ops == {"quantizer": False, "cpu_adam": True}
        assert info.accelerator_name == "cuda"


def test_gds_gets_the_compiled_pin_memory_that_it_links_to(ops):
    if before("0.19.5"):
        pytest.skip("this DeepSpeed has no pin_memory op")
    from deepspeed.ops.op_builder.builder import OpBuilder
    from deepspeed.ops.op_builder.gds import GDSBuilder

    compiled = []
    compiling = mock.patch.object(OpBuilder, "jit_load", lambda self, _: compiled.append(self.name))
    with compiling, mock.patch.dict(_builders.installed_ops()):
        GDSBuilder().load()
    assert compiled == ["pin_memory", "gds"]


@pytest.mark.needs_torch(1, 13)
@pytest.mark.parametrize(
    ("name", "options", "lost"),
    [
        ("LAMB", {}, r"the LAMB rule \(for Adam's\), max_grad_norm=1\.0\."),
        ("Lion", {}, r"the Lion rule \(for Adam's\)\."),
        ("AdamW", {"max_grad_norm": 0.5, "maximize": True}, r"max_grad_norm=0\.5, maximize=True\."),
        ("Adam", {"weight_decay": 0.1}, r"decoupled_weight_decay=False\."),
        ("AdamW", {"master_weights": True}, None),
    ],
)
def test_the_user_is_told_what_a_swap_drops(classes, caplog, name, options, lost):
    """As the Accelerate of the old stacks' time swaps it."""
    groups = [{"params": [torch.ones(3)]}, {"params": [torch.ones(2)], "weight_decay": 0.0}]
    optimizer = getattr(fusedopt, name)(groups, **options)
    classes["DeepSpeedCPUAdam"](optimizer.param_groups, lr=0.1)
    told = re.findall("replaced by DeepSpeedCPUAdam.*That drops (.*) Name the rule", caplog.text)
    assert [bool(re.fullmatch(lost, text)) for text in told] == [True] * bool(lost)


@pytest.mark.needs_torch(1, 13)
def test_muons_adamw_groups_are_swapped_too(classes, caplog):
    groups = [{"params": [torch.ones(3, 3)]}, {"params": [torch.ones(2)], "use_muon": False}]
    classes["DeepSpeedCPUAdam"](fusedopt.Muon(groups).param_groups, lr=0.1)
    assert "the Muon rule" in caplog.text


def test_accelerates_own_swap_is_seen(classes, caplog):
    swapping = pytest.importorskip("accelerate.utils.deepspeed")
    swapping.map_pytorch_optim_to_deepspeed(torch.optim.AdamW([torch.ones(3)], maximize=True))
    swapping.map_pytorch_optim_to_deepspeed(fusedopt.Adam([torch.ones(3)], weight_decay=0.1))
    assert "replaced" not in caplog.text
    swapping.map_pytorch_optim_to_deepspeed(fusedopt.LAMB([torch.ones(3)]))
    assert "the LAMB rule" in caplog.text
