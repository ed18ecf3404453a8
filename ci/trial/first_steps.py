"""Steps an installed fusedopt.AdamW beside torch's, and prints what served it as JSON.

It runs inside the sandbox, where there is only torch and the wheel under test.
"""

import json
import platform
import shutil
import sys
from collections.abc import Callable
from functools import partial

import torch

import fusedopt


def compare_dtypes(kind: Callable[..., torch.optim.Optimizer]) -> None:
    """Each dtype has kernels of its own, and a compiler can get just one of them wrong."""
    start, grad = torch.randn(2, 17, 59).bfloat16()
    results = []
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        param = start.to(dtype, copy=True)
        param.grad = (grad.sign() + grad).to(dtype)  # far from 0, where a square would underflow
        kind([param], lr=0.5, weight_decay=1e-3).step()
        results.append(param.float())
        tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(results[-1], results[0], rtol=tolerance, atol=tolerance)


def main() -> None:
    if compilers := list(filter(shutil.which, ("cc", "gcc", "g++", "c++", "clang", "nvcc"))):
        sys.exit(f"the step would prove nothing, because {compilers[0]} is here")

    torch.manual_seed(0)
    # The large one goes to the thread pool, and the odd lengths leave tails after the vectors.
    ours = [torch.randn(shape, requires_grad=True) for shape in [(1,), (33, 7), (1_000_003,)]]
    theirs = [param.detach().clone().requires_grad_() for param in ours]
    optimizers = [fusedopt.AdamW(ours, lr=0.1), torch.optim.AdamW(theirs, lr=0.1)]
    for _ in range(3):
        for param, twin in zip(ours, theirs):  # noqa: B905 (Python 3.9 runs this)
            param.grad = twin.grad = torch.randn_like(param)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    sgd = partial(fusedopt.SGD, momentum=0.9)
    for kind in (
        fusedopt.AdamW,
        fusedopt.LAMB,
        fusedopt.Lion,
        fusedopt.Adagrad,
        sgd,
        fusedopt.Muon,
    ):
        compare_dtypes(kind)

    # A refusal unwinds through the module's own C++ runtime, which is where a bad link aborts.
    optimizers[0].state[ours[1]]["exp_avg"] = torch.zeros(2)
    try:
        optimizers[0].step()
    except (RuntimeError, ValueError):
        pass
    else:
        sys.exit("state of the wrong shape was not refused")

    report = {
        "torch": str(torch.__version__),
        "glibc": platform.libc_ver()[1],
        "modules": [name for name in sys.modules if name.endswith(("._linked", "._portable"))],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
