"""Times DeepSpeed's classes, with whichever ops DeepSpeed loads, by fusedopt.bench's method.

Arguments: a JSON file to write, then workloads. It does its imports, then waits for its input to
be closed, so that several can start together and measure in turn.
"""

import functools
import json
import sys
import time
import traceback
from pathlib import Path

import cpuinfo
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb

from fusedopt.bench.device import open_device
from fusedopt.bench.timing import WARM_UP_CALLS, wall_seconds
from fusedopt.bench.workloads import WORKLOADS
from with_deepspeed.comparison.report import milliseconds

ACCELERATOR = get_accelerator().device_name()
MOST_PARAMETERS_ON_CPU = 150e6
PIECE = 1 << 24


def make_params(shapes, device, dtype=torch.float32):
    # Drawing every value would take longer than the timing.
    params = [torch.full(shape, 0.5, device=device, dtype=dtype) for shape in shapes]
    for param in params:
        param.grad = torch.full_like(param, 0.01)
    return params


def first_step(kind, device):
    """Seconds in the constructor, which loads the op, and in the step after it."""
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 3))
    net.to(device)(torch.randn(2, 3, 16, 16, device=device)).sum().backward()
    clock = open_device(torch.device(device))
    clock.synchronize()
    start = time.perf_counter()
    optimizer = kind(filter(lambda p: p.requires_grad, net.parameters()))
    constructed = time.perf_counter()
    optimizer.step()
    clock.synchronize()
    return [constructed - start, time.perf_counter() - constructed]


def step_seconds(kind, shapes, device, dtype=torch.float32, **arguments):
    optimizer = kind(make_params(shapes, device, dtype), lr=1e-4, weight_decay=0.01)
    step = functools.partial(optimizer.step, **arguments)
    for _ in range(WARM_UP_CALLS):
        step()
    return wall_seconds(step, open_device(torch.device(device)))


def copy_out_seconds(size):
    """The step of ZeRO-3 offload in bf16, without the transfer to the GPU."""
    out = torch.zeros(PIECE, dtype=torch.bfloat16)
    pieces = (PIECE, lambda param, start, count: out[:count], lambda *_: None)
    return step_seconds(DeepSpeedCPUAdam, [(size,)], "cpu", grad_scale=0.5, bf16_copy=pieces)


def measurements(workloads):
    """Yields a name and the call that measures it."""
    kinds = {FusedAdam: ACCELERATOR, FusedLamb: ACCELERATOR, DeepSpeedCPUAdam: "cpu"}
    for kind, device in kinds.items():
        yield f"{kind.__name__} first", functools.partial(first_step, kind, device)
    for kind, device in kinds.items():
        for name in workloads:
            shapes = WORKLOADS[name].shapes
            if device != "cpu" or WORKLOADS[name].parameters <= MOST_PARAMETERS_ON_CPU:
                measure = functools.partial(step_seconds, kind, shapes, device)
                yield f"{kind.__name__} {name}", measure
                if kind is FusedAdam:
                    yield f"FusedAdam-bf16 {name}", functools.partial(measure, torch.bfloat16)
    yield "DeepSpeedCPUAdam-copy-out flat-100m", functools.partial(copy_out_seconds, 100_000_000)


def main(output, *workloads):
    torch.optim.SGD([torch.zeros(1)]).step()  # Any first optimizer pays for imports of torch's.
    # DeepSpeedCPUAdam's constructor takes seconds over it, which need to be seen only once.
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
    sys.stdin.read()
    results = {}
    for name, measure in measurements(workloads):
        try:
            results[name] = measure()
            print(f"{Path(output).stem}: {name}: {milliseconds(results[name])} ms")
        except Exception:
            traceback.print_exc()
        Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
