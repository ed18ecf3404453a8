"""Unmodified scripts on the CPU, with real DeepSpeed and no compiler."""

import json
import re
import shutil
from pathlib import Path

import pytest

from fusedopt.deepspeed._contracts import NEWEST
from with_deepspeed.environment import before, reserved_port, single_rank

pytestmark = pytest.mark.usefixtures("_deepspeed_installed")

PROGRAMS = Path(__file__).parent / "programs"
ON_THE_CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
ANNOUNCEMENT = "fusedopt: serving fused_adam, cpu_adam, fused_lamb, "
CANNOT_BUILD = "Ninja is required|ninja not being installed|Error building extension"


@pytest.fixture
def _engine_starts():
    if before("0.14.1"):
        pytest.skip("without a GPU, this DeepSpeed's engine needs Intel's packages")


def assert_trained(results):
    assert results
    for name, result in results.items():
        if name.startswith("adamw"):
            assert result["losses"] == pytest.approx(result["losses with torch"], rel=1e-4)
        else:
            assert result["losses"] == sorted(set(result["losses"]), reverse=True)


def test_there_is_no_compiler(environment):
    path = environment.variables()["PATH"]
    assert not any(shutil.which(tool, path=path) for tool in ["gcc", "c++", "nvcc", "ninja"])


@pytest.mark.usefixtures("_engine_starts")
@pytest.mark.slow
def test_trainer_finetunes_t5_under_zero2_offload(hooked):
    output = hooked.run(PROGRAMS / "finetune_t5.py", **ON_THE_CPU, **single_rank()).stdout
    result = json.loads((hooked.folder / "result.json").read_text())
    assert result["optimizer"] == "DeepSpeedCPUAdam"
    assert result["losses"][-1] < 0.5 * result["losses"][0]
    assert output.count(ANNOUNCEMENT) == 1


@pytest.mark.usefixtures("_engine_starts")
def test_two_ranks_train_under_the_deepspeed_launcher(hooked):
    (hooked.folder / "hosts").write_text("localhost slots=2\n")
    launcher = ["-m", "deepspeed.launcher.runner", "--hostfile=hosts", "--no_ssh_check"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={reserved_port()}"]
    output = hooked.run(*launcher, PROGRAMS / "train_mlp.py", **ON_THE_CPU).stdout
    assert output.count(ANNOUNCEMENT) == 2
    for rank in range(2):
        assert_trained(json.loads((hooked.folder / f"rank{rank}.json").read_text()))
    assert list((hooked.folder / "swap").rglob("*.swp"))
    assert not list((hooked.folder / "extensions").rglob("*.*"))


def test_an_old_engine_trains_where_intels_packages_are_stood_in_for(hooked):
    """Their CPU accelerator only imports those two, once gloo takes the place of oneCCL."""
    if before("0.12.6") or not before("0.14.1"):
        pytest.skip("older engines fail on the CPU whatever is done, and later ones need no help")
    for name in ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch"):
        (hooked.folder / f"{name}.py").touch()
    program = f"""
import deepspeed, runpy
deepspeed.get_accelerator()._communication_backend_name = "gloo"
runpy.run_path({str(PROGRAMS / "train_mlp.py")!r})
"""
    # Its other stages fail on the CPU, with any optimizer.
    hooked.run("-c", program, SETUPS=".*zero2", **ON_THE_CPU, **single_rank())
    results = json.loads((hooked.folder / "rank0.json").read_text())
    # That engine does not follow plain torch on the CPU, so torch's AdamW runs inside it too.
    ours, torchs = (results.pop(name)["losses"] for name in ("adamw-zero2", "adamw-zero2-torchs"))
    assert ours == pytest.approx(torchs, rel=1e-4)
    assert_trained(results)


@pytest.mark.usefixtures("_engine_starts")
def test_without_the_hook_the_same_script_fails(environment):
    result = environment.run(PROGRAMS / "train_mlp.py", check=False, **ON_THE_CPU, **single_rank())
    assert result.returncode != 0
    assert re.search(CANNOT_BUILD, result.stdout)


@pytest.mark.usefixtures("_engine_starts")
@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}",
        "accelerate.commands.launch --cpu --num_processes=1",
    ],
    ids=["torchrun", "accelerate"],
)
@pytest.mark.slow
def test_the_hook_reaches_the_processes_of_other_launchers(hooked, launcher):
    script = hooked.folder / "script.py"
    script.write_text("import deepspeed; deepspeed.ops.op_builder.FusedAdamBuilder().load()")
    output = hooked.run("-m", *launcher.format(port=reserved_port()).split(), script, **ON_THE_CPU)
    assert output.stdout.count(ANNOUNCEMENT) == (2 if "nproc" in launcher else 1)


@pytest.mark.usefixtures("_engine_starts")
@pytest.mark.slow
def test_a_notebook_can_enable_it_after_a_build_has_failed(environment):
    program = f"""
import runpy, torch, fusedopt.deepspeed
from deepspeed.ops.adam import FusedAdam

param = torch.ones(3)
param.grad = torch.ones(3)
try:
    FusedAdam([param])
except RuntimeError as error:
    print(error)
fusedopt.deepspeed.enable()
fusedopt.deepspeed.enable()
optimizer = FusedAdam([param])
optimizer.register_step_post_hook(lambda *_: print("stepped"))
optimizer.step()
optimizer.step()
runpy.run_path({str(PROGRAMS / "train_mlp.py")!r})
"""
    output = environment.run(
        "-c", program, SETUPS="adamw-zero2", **ON_THE_CPU, **single_rank()
    ).stdout
    assert re.search(CANNOT_BUILD, output)
    assert output.count(ANNOUNCEMENT) == 1
    assert output.count("stepped\n") == 2


def test_troubleshooting_has_the_ways_out_for_8_bit_moments(hooked):
    if before(NEWEST):
        pytest.skip("the manual quotes the newest release's errors")
    hooked.run(PROGRAMS / "coded_state.py", **ON_THE_CPU, **single_rank())
    results = json.loads((hooked.folder / "results.json").read_text())
    manual = (Path(__file__).parents[2] / "docs" / "troubleshooting.md").read_text()
    messages = {
        "zero2": "narrow() cannot be applied to a 0-dim tensor",
        "zero3": "KeyError: 'exp_avg'",
        "nvme": "its exp_avg_codes is not a tensor of torch.int8",
    }
    for name, message in messages.items():
        assert message in results[name]["error"]
        assert message in manual
        assert results[name]["losses"] == pytest.approx(results[name]["expected"], rel=0.02)
