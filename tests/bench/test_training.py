import json
from dataclasses import replace

import pytest
import torch

from fusedopt.bench.harness.device import open_device
from fusedopt.bench.step.workloads import WORKLOADS
from fusedopt.bench.training import __main__ as training
from fusedopt.bench.training import models, recipes
from fusedopt.bench.training.loops import Schedule
from fusedopt.bench.training.measurement import Bench

pytest.importorskip("transformers", reason="needs the packages in requirements/frameworks.txt")

BENCH = Bench(open_device(torch.device("cpu")), [models.Batch(1, 8)], steps=1)
MASTER = recipes.RECIPES["master"]


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_recipes_are_measured_beside_the_bare_step(device, tmp_path, capfd):
    names = ["master", "int8-master24+backward+host"]
    small = ["--models", "tiny", "--batches", "1x8", "2X8", "--steps", "1", "--device", device]
    chosen = ["--recipes", *names, "--peers", "torch-fused"]
    assert training.main([*small, *chosen, "--output", str(tmp_path / "report.json")]) == 0

    report = json.loads((tmp_path / "report.json").read_text())
    assert bool(report["link_bytes_per_second"]) == (device != "cpu")
    results = report["results"]
    assert [(r["recipe"], r["batch"], r["status"]) for r in results] == [
        (name, batch, "ok") for name in ("bare", *names, "torch-fused") for batch in ("1x8", "2x8")
    ]
    bare, _, master, *_ = results
    assert master["losses"][-1] < master["losses"][0] == pytest.approx(bare["losses"][-1])
    assert master["state_bytes"] == pytest.approx(10 * models.MODELS["tiny"].parameters, rel=1e-3)
    assert (master["gpu_bytes"] is None) == (device == "cpu")
    row = capfd.readouterr().out.splitlines()[5].split()
    assert row[:5] == [
        "tiny",
        "1x8",
        "master",
        f"{master['ms']:.1f}",
        f"{master['ms'] / bare['ms']:.2f}",
    ]


def test_passes_clipping_and_a_resume_change_no_loss(device, tmp_path):
    bench = replace(BENCH, device=open_device(torch.device(device)), schedule=Schedule(2, 1.0))
    [plain] = bench.measure("tiny", recipes.RECIPES["int8-master24"])
    [parked] = replace(bench, resume_in=tmp_path).measure(
        "tiny", recipes.RECIPES["int8-master24+host+grads"]
    )
    assert (parked.status, parked.losses) == ("ok", plain.losses)
    [skipped] = bench.measure("tiny", recipes.RECIPES["master+backward"])
    assert (skipped.status, skipped.reason) == ("skipped", "it cannot clip")


def test_the_trainer_takes_the_steps_of_the_plain_loop(device, tmp_path):
    state = pytest.importorskip("accelerate.state").AcceleratorState
    bench = replace(BENCH, device=open_device(torch.device(device)), schedule=Schedule(2, 1.0))
    [plain] = bench.measure("tiny", recipes.RECIPES["int8-master24+host+grads"])
    [trainer] = replace(bench, resume_in=tmp_path).measure(
        "tiny", recipes.RECIPES["int8-master24+host+grads+trainer"]
    )
    state._reset_state(reset_partial_state=True)  # Or later tests would get this device.
    assert (trainer.status, trainer.reason, trainer.state_bytes) == ("ok", None, plain.state_bytes)
    assert trainer.losses == pytest.approx(plain.losses, abs=5e-3)


def test_host_memory_is_each_recipes_own_peak():
    def attach(model, schedule):
        torch.ones(200_000_000, dtype=torch.int8)
        return MASTER.attach(model, schedule)

    [greedy] = BENCH.measure("tiny", replace(MASTER, attach=attach))
    [modest] = BENCH.measure("tiny", MASTER)
    if greedy.host_bytes is None:
        pytest.skip("this system cannot reset a process's peak of memory")
    assert greedy.host_bytes - modest.host_bytes == pytest.approx(200e6, rel=0.25)


def test_optimizer_that_does_nothing_fails():
    [result] = BENCH.measure("tiny", replace(MASTER, attach=recipes.BARE.attach))
    assert (result.status, result.reason) == ("failed", "the loss did not fall")


def test_recipe_that_does_not_fit_is_skipped():
    [result] = BENCH.measure("llama-7b", replace(MASTER, host_bytes=1e6))
    assert (result.status, result.ms) == ("skipped", None)
    assert "GB of host memory" in result.reason


def test_models_have_their_sizes():
    sizes = {name: shape.parameters for name, shape in models.MODELS.items()}
    tiny = models.make_model(models.MODELS["tiny"], torch.device("cpu"))
    assert {param.dtype for param in tiny.parameters()} == {torch.bfloat16}
    assert sizes == {
        "tiny": tiny.num_parameters(),
        "llama-1b": WORKLOADS["llama-1b"].parameters,
        "llama-7b": 6_738_415_616,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batches", "1024"], "such as 2x1024"),
        (["--batches", "0x8"], "at least 1x2"),
        (["--steps", "0"], "at least 1"),
        (["--device", "cpu", "--gpu-memory", "22"], "needs a GPU"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        training.main(arguments)
    assert message in capsys.readouterr().err
