import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.needs_torch(2, 11)
@pytest.mark.parametrize(("wrapper", "ranks"), [("fsdp2", 2), ("deepspeed", 1)])
def test_a_name_trains_and_resumes_as_adamw_torch(tmp_path, wrapper, ranks):
    if not all(map(find_spec, ["transformers", *{wrapper} & {"deepspeed"}])):
        pytest.skip("needs the packages in requirements/frameworks.txt")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    variables = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    result = subprocess.run(
        [*torchrun, "-m", "frameworks.sharded_by_name", wrapper],
        env={**os.environ, **variables, "OMP_NUM_THREADS": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
