import os
import platform
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import fusedopt
from fusedopt._loader import load_backend
from runs import clones, give_grads, make_params, snapshot

HERE = Path(__file__).parent
INSTRUCTION_SETS = [
    *(["neon"] if platform.machine() == "aarch64" else ["avx512", "avx2"]),
    "baseline",
]


def run_python(*arguments, **environment):
    environment = {**os.environ, **environment}
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("isa", INSTRUCTION_SETS[1:])
@pytest.mark.slow
def test_the_arithmetic_on_older_instruction_sets(isa):
    if INSTRUCTION_SETS.index(isa) <= INSTRUCTION_SETS.index(load_backend(()).cpu_isa()):
        pytest.skip("the other tests run on this one, or this CPU lacks it")
    files = [str(HERE / f"test_{name}.py") for name in ("rules", "precision", "layouts", "codes")]
    selection = (
        "not cuda and not timm and not any_shape and not thousands and not drift and not stream"
    )
    output = run_python(
        "-c",
        "import sys, pytest, fusedopt._loader as loader;"
        "print(loader.load_backend(()).cpu_isa());"
        "sys.exit(pytest.main(sys.argv[1:]))",
        *("-q", "-k", selection, *files),
        FUSEDOPT_CPU_ISA=isa,
    )
    assert output.startswith(isa)


THREADS_AND_FORK = """
import os, signal, torch, fusedopt
from pathlib import Path

def workers():
    return [t.read_text() for t in Path("/proc/self/task").glob("*/comm")].count("fusedopt\\n")

def openmp_runtimes():
    paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    return {path for path in paths if "omp" in Path(path).name}

p = torch.ones(4_000_000)
p.grad = torch.ones_like(p)
optimizer = fusedopt.AdamW([p])
before = openmp_runtimes()
for threads in (1, 3):
    torch.set_num_threads(threads)
    for _ in range(20):
        optimizer.step()
    assert workers() == threads - 1, (threads, workers())
assert openmp_runtimes() == before

if (child := os.fork()) == 0:
    signal.alarm(60)
    for _ in range(20):
        optimizer.step()
    os._exit(0 if workers() == 2 and optimizer.state[p]["step"].item() == 60 else 1)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_threads_follow_torch_and_survive_a_fork():
    assert run_python("-c", THREADS_AND_FORK, CUDA_VISIBLE_DEVICES="") == "0\n"


def test_optimizers_step_from_several_threads_at_once():
    first = make_params([500_000], "cpu")
    models = [first, clones(first), clones(first)]
    give_grads(*models)
    optimizers = [fusedopt.LAMB(params) for params in models]

    def train(optimizer):
        for _ in range(20):
            optimizer.step()

    threads = [threading.Thread(target=train, args=[optimizer]) for optimizer in optimizers[1:]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    train(optimizers[0])
    assert snapshot(optimizers[0]) == snapshot(optimizers[1]) == snapshot(optimizers[2])


def test_other_python_threads_run_during_a_step():
    p = torch.ones(8_000_000)
    p.grad = torch.ones_like(p)
    optimizer = fusedopt.Adam([p], lr=1.0)
    weights, saw_half_a_step = p.numpy(), threading.Event()

    def train():
        for _ in range(1000):  # On a busy machine the watcher can miss many.
            if not saw_half_a_step.is_set():
                optimizer.step()

    stepper = threading.Thread(target=train)
    stepper.start()
    while stepper.is_alive():
        # Reading `last` before and after `first` rules out a whole step in between.
        last, first, last_again = weights[-1], weights[0], weights[-1]
        if last == last_again != first:
            saw_half_a_step.set()
    assert saw_half_a_step.is_set()
