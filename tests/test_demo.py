import importlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fusedopt.bench.step.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
SHORT = ["--model", "tiny", "--steps", "20", "--batch-size", "2"]


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a model this small, more only wait for each other.
    yield importlib.import_module("train_gpt")
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_every_recipe_trains(demo, capsys, device):
    runs = [name for name in demo.RECIPES if name != demo.BASELINE]
    assert demo.main([*SHORT, "--device", device, "--runs", *runs]) == 0
    last_losses = next(row for row in capsys.readouterr().out.splitlines() if "19-20" in row)
    theirs, ours, *others = map(float, last_losses.split()[3:])
    assert ours == pytest.approx(theirs, rel=0.01)
    assert len(others) == 9


@pytest.mark.slow
def test_seeds_are_summarized_and_give_the_same_in_parallel(demo, capsys):
    def summary(jobs):
        seeds = ["--steps", "10", "--seeds", "3", "4", "--jobs", jobs]
        assert demo.main([*SHORT, "--device", "cpu", *seeds]) == 0
        *_, theirs, ours = capsys.readouterr().out.splitlines()
        assert ours.split()[0] == "adamw"
        return [float(cell) for cell in theirs.split()[1:4]]

    first, second, mean = summary("1")
    assert first != second
    assert mean == pytest.approx((first + second) / 2, abs=1e-4)
    assert summary("2") == pytest.approx([first, second, mean], abs=2e-4)


def test_lora_trains_the_adapters_alone(demo, capsys):
    assert demo.main([*SHORT, "--device", "cpu", "--lora", "--no-clip"]) == 0
    assert "0.07M trained parameters in 32 tensors" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("lr", "complaint"),
    [
        (3e-4, "the loss parts from torch's"),
        (1e-12, "the loss on the first batch has not fallen"),
        (1e30, "the loss is not finite"),
    ],
)
def test_wrong_optimizer_fails_the_demo(demo, monkeypatch, capsys, lr, complaint):
    monkeypatch.setitem(demo.RECIPES, "adamw", replace(demo.RECIPES["adamw"], lr=lr))
    assert demo.main([*SHORT, "--device", "cpu", "--steps", "10"]) == 1
    assert f"adamw: {complaint}" in capsys.readouterr().out


def test_big_model_is_gpt2_small(demo):
    with torch.device("meta"):
        model = demo.GPT(demo.SIZES["gpt2"])
    assert [tuple(param.shape) for param in model.parameters()] == WORKLOADS["gpt2"].shapes


@pytest.mark.slow
def test_environment_borrows_the_torch_that_is_there(tmp_path):
    script = """
        set -euo pipefail
        export PYTHON=$1 FUSEDOPT_VENV=$2 PIP_NO_INDEX=1
        source scripts/environment.sh
        enter_environment
        python -c 'import sys, importlib.util as u; print(sys.prefix, u.find_spec("torch").origin)'
    """
    venv = tmp_path / "with space"
    command = ["bash", "-c", script, "bash", sys.executable, venv]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output == f"{venv} {torch.__file__}\n"
