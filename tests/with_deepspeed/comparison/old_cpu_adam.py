"""Compares the served cpu_adam with the installed release's own, for DeepSpeed before 0.8.1.

Those releases build it only with CUDA, so it is compiled here with no_cuda.h in that place.
"""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import CPUAdamBuilder
from torch.utils import cpp_extension

import fusedopt.deepspeed

LIMIT = 2e-5  # Of the largest element, as for the recorded trajectories.
STEPS = 50
LENGTH = 100_003  # Flat, as ZeRO passes it. An odd length reaches the vector loops and their tail.
CUDA_HEADERS = "context cublas_v2 cuda cuda_fp16 cuda_runtime_api curand custom_cuda_layers"


def build_own_op(folder):
    csrc = Path(deepspeed.__file__).parent / "ops" / "csrc"
    shutil.copytree(csrc / "includes", folder, dirs_exist_ok=True)
    for name in CUDA_HEADERS.split():
        (folder / f"{name}.h").write_text("")
    flags = ["-O2", "-fopenmp", "-march=native", CPUAdamBuilder().simd_width()]
    flags += [f"-I{folder}", "-include", str(Path(__file__).resolve().with_name("no_cuda.h"))]
    source = shutil.copy(csrc / "adam" / "cpu_adam.cpp", folder)
    return cpp_extension.load("own_cpu_adam", [str(source)], flags, build_directory=str(folder))


def train(decoupled, corrects, copies):
    """Returns the weights and the moments."""
    torch.manual_seed(0)
    param, copy = torch.randn(LENGTH), torch.zeros(LENGTH).half()
    options = {"adamw_mode": decoupled, "bias_correction": corrects}
    optimizer = DeepSpeedCPUAdam([param], lr=0.01, weight_decay=0.1, **options)
    for _ in range(STEPS):
        param.grad = torch.randn(LENGTH)
        optimizer.step(fp16_param_groups=[[copy]] if copies else None)
    assert torch.equal(copy, param.half()) == copies
    return param, optimizer.state[param]["exp_avg"], optimizer.state[param]["exp_avg_sq"]


def main():
    cases = list(itertools.product([True, False], repeat=3))
    with tempfile.TemporaryDirectory() as folder:
        own_op = build_own_op(Path(folder))
    with mock.patch.object(CPUAdamBuilder, "load", return_value=own_op):
        own = [tensor for case in cases for tensor in train(*case)]
    fusedopt.deepspeed.enable()
    served = [tensor for case in cases for tensor in train(*case)]
    differences = [(ours - it).abs().max() / it.abs().max() for ours, it in zip(served, own)]
    worst = torch.stack(differences).max().item()
    print(
        f"cpu_adam is within {worst:.1e} of DeepSpeed {deepspeed.__version__}'s own, "
        f"in {len(cases)} cases of {STEPS} steps. The limit is {LIMIT:.0e}."
    )
    return not worst <= LIMIT


if __name__ == "__main__":
    sys.exit(main())
