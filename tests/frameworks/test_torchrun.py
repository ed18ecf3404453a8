import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedopt

pytestmark = pytest.mark.needs_torch(2, 6)

SCRIPT = Path(__file__).parents[2] / "examples" / "with_fsdp2.py"


def printed_norms(ranks, *arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    # torchrun keeps the free port that it finds. One found here could be taken in the meantime.
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [*torchrun, SCRIPT, *arguments],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return [float(norm) for norm in re.findall(r"gradient norm (\S+)", result.stdout)]


@pytest.mark.slow
def test_fsdp2_example_resumes_on_fewer_ranks_and_equals_one_process(example, tmp_path):
    arguments = ["--steps=2", f"--checkpoint={tmp_path / 'checkpoint'}"]
    norms = printed_norms(2, *arguments) + printed_norms(1, *arguments)

    script = example("with_fsdp2", needs="torch")
    torch.manual_seed(0)
    model = script.GPT(script.SIZES["tiny"])
    optimizer = fusedopt.LAMB(model.parameters(), lr=1e-2)
    data = script.batches(script.topics["types"], 12, 65, torch.device("cpu"))
    expected = []
    for _ in range(4):
        model(next(data)).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(optimizer.grad_norm.item())
    assert norms == pytest.approx(expected, rel=1e-4)
