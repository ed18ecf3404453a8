"""Unmodified scripts under DeepSpeed before 0.8, as scripts/test-oldest-stacks installs it."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from fusedopt._compat import RELEASE
from with_deepspeed.environment import before, single_rank

PROGRAM = Path(__file__).parent / "programs" / "train_old_engine.py"
CLASSES = {
    "adam": "FusedAdam",
    "adam-fp16": "FusedAdam",
    "adam-zero2": "FusedAdam",
    "adam-zero2-offload": "DeepSpeedCPUAdam",
    "lamb": "FusedLamb",
    "lamb-fp16": "FusedLamb",
}


@pytest.fixture(autouse=True)
def _is_old(_deepspeed_installed):
    if not before("0.8.0"):
        pytest.skip("the program cannot point a later engine at the host")


def test_the_engine_trains_with_no_compiler(hooked, device):
    output = hooked.run(PROGRAM, device, *CLASSES, **single_rank()).stdout
    assert output.count("fusedopt: serving fused_adam, cpu_adam, fused_lamb, ") == 1
    results = json.loads((hooked.folder / "results.json").read_text())
    assert {name: result["optimizer"] for name, result in results.items()} == CLASSES
    for name, result in results.items():
        assert result["losses"] == sorted(set(result["losses"]), reverse=True), name
        if name.startswith("adam"):
            assert result["with torch"]["optimizer"] == "AdamW"
            assert result["losses"] == pytest.approx(result["with torch"]["losses"], rel=1e-3), name
    assert not (hooked.folder / "extensions").exists()


@pytest.mark.skipif(RELEASE >= (1, 13), reason="the errors are those of the oldest stacks")
@pytest.mark.parametrize(
    ("setup", "op"), [("adam", "fused_adam"), ("adam-zero2-offload", "cpu_adam")]
)
def test_without_the_hook_it_stops_at_the_compiler(environment, setup, op):
    def output():
        variables = {"TORCH_CUDA_ARCH_LIST": "7.0", **single_rank()}
        result = environment.run(PROGRAM, "cpu", setup, check=False, **variables)
        assert result.returncode != 0
        return result.stdout

    assert re.search("FileNotFoundError: .*/bin/nvcc", output())
    add_a_toolchain_that_is_too_old(environment.folder)
    assert f"RuntimeError: Error building extension '{op}'" in output()


def add_a_toolchain_that_is_too_old(folder):
    """Each compiler tells its version, and refuses to compile."""
    (folder / "bin" / "ninja").symlink_to(Path(sys.executable).with_name("ninja"))
    versions = {"bin/c++": "4.8.5", "no-toolkit/bin/nvcc": f"release {torch.version.cuda}, V"}
    for name, version in versions.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'#!/bin/sh\necho "{version}"\n[ $# -le 2 ]\n')
        (folder / name).chmod(0o755)
