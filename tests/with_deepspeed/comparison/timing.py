"""Times DeepSpeed's classes, with whichever ops DeepSpeed loads, by fusedopt.bench's method.

Arguments: a JSON file to write, ops with commas between, then workloads. It does its imports, then
waits for its input to be closed, so that several can start together and measure in turn.
"""

import functools
import itertools
import json
import statistics
import sys
import time
import timeit
import traceback
from importlib import import_module
from pathlib import Path

import cpuinfo
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import AsyncIOBuilder, CPUAdamBuilder

from fusedopt.bench.harness.device import open_device
from fusedopt.bench.harness.timing import WARM_UP_CALLS, wall_seconds
from fusedopt.bench.step.workloads import WORKLOADS
from fusedopt.deepspeed._contracts import CONTRACTS
from with_deepspeed.comparison.report import milliseconds

ACCELERATOR = get_accelerator().device_name()
MOST_PARAMETERS_ON_CPU = 150e6
PIECE = 1 << 24
# Block size, queue depth, single submit, overlap and threads: DeepSpeed's defaults, and deeper.
AIO = {"default": (1 << 20, 8, False, True, 1), "deep": (1 << 20, 32, False, True, 8)}
BATCHES = [(1, 256), (32, 4)]  # Files, and the MiB in each.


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


def rollback_seconds(size):
    # With these betas, moments of one stay as they are however often it is called.
    arguments = 0, 9, 1e-4, 0.5, 0.5, 1e-8, 0.01, True, *torch.ones(4, size)
    undo = functools.partial(CPUAdamBuilder().load().adam_rollback, *arguments)
    return wall_seconds(undo, open_device(torch.device("cpu")))


def file_seconds(function, files, megabytes, aio, folder):
    """For a batch of transfers and the wait for them, as ZeRO makes."""
    handle = AsyncIOBuilder().load().aio_handle(*aio)
    buffers = [handle.new_cpu_locked_tensor(megabytes << 18, torch.empty(0)) for _ in range(files)]

    def transfer(function):
        for number, buffer in enumerate(buffers):
            getattr(handle, function)(buffer, f"{folder}/{number}.swp")
        handle.wait()

    for buffer in buffers:
        buffer.normal_()
    transfer("async_pwrite")
    seconds = statistics.median(timeit.repeat(lambda: transfer(function), number=1, repeat=9))
    for buffer in buffers:
        handle.free_cpu_locked_tensor(buffer)
    return seconds


def measurements(ops, workloads, folder):
    """Yields a name and the call that measures it."""
    kinds = {
        getattr(import_module(f"deepspeed.{c.caller}"), c.optimizer): ACCELERATOR
        if c.on_gpu
        else "cpu"
        for c in CONTRACTS
        if c.optimizer and c.op in ops
    }
    for kind, device in kinds.items():
        yield f"{kind.__name__} first", functools.partial(first_step, kind, device)
    for kind, device in kinds.items():
        for name in workloads:
            shapes = WORKLOADS[name].shapes
            if device != "cpu" or WORKLOADS[name].parameters <= MOST_PARAMETERS_ON_CPU:
                measure = functools.partial(step_seconds, kind, shapes, device)
                yield f"{kind.__name__} {name}", measure
                if kind.__name__ in ("FusedAdam", "FusedLion"):
                    yield f"{kind.__name__}-bf16 {name}", functools.partial(measure, torch.bfloat16)
    if "cpu_adam" in ops:
        yield "DeepSpeedCPUAdam-copy-out flat-100m", functools.partial(copy_out_seconds, 10**8)
        yield "DeepSpeedCPUAdam-rollback flat-100m", functools.partial(rollback_seconds, 10**8)
    for function in ("async_pread", "async_pwrite") * ("async_io" in ops):
        for (label, aio), (files, megabytes) in itertools.product(AIO.items(), BATCHES):
            measure = functools.partial(file_seconds, function, files, megabytes, aio, folder)
            yield f"{function}-{label} {files}x{megabytes}MiB", measure


def main(output, ops, *workloads):
    torch.optim.SGD([torch.zeros(1)]).step()  # Any first optimizer pays for imports of torch's.
    sys.stdin.read()
    results = {}
    for name, measure in measurements(ops.split(","), workloads, Path(output).parent):
        try:
            results[name] = measure()
            print(f"{Path(output).stem}: {name}: {milliseconds(results[name])} ms")
        except Exception:
            traceback.print_exc()
        Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    # The constructors for the CPU take seconds over it, which need to be seen only once.
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
    main(*sys.argv[1:])
