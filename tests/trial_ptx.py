"""scripts/test-old-gpus runs this first, to show that its tests run the PTX that it built."""

import os
import subprocess
import sys

import pytest

from fusedopt._loader import load_backend
from fusedopt._loader.backends import find_backends

pytestmark = pytest.mark.gpu


def test_the_backend_that_serves_the_gpu_has_that_ptx_alone():
    module = load_backend((0,)).__name__
    (code,) = [backend.code for backend in find_backends() if backend.module == module]
    assert (code.archs, code.ptx) == ((), (f"compute_{os.environ['EXPECTED_PTX']}",))


def test_its_kernels_run_only_if_the_driver_may_compile_them():
    backend = load_backend((0,))
    assert not backend.probe_gpu(0)
    script = f"import torch, {backend.__name__} as backend; print(backend.probe_gpu(0) or '')"
    no_compiler = {**os.environ, "CUDA_DISABLE_PTX_JIT": "1", "CUDA_CACHE_DISABLE": "1"}
    refusal = subprocess.check_output([sys.executable, "-c", script], env=no_compiler, text=True)
    assert refusal.strip(), "the backend has machine code for this GPU"
