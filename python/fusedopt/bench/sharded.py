"""Prints the host time of a step over FSDP2's parameters, beside that of torch's fused AdamW.

The host's work does not depend on the size of a shard, so one rank is enough. It is the time until
one call on an idle device returns. On the CPU, where that includes the arithmetic, it shows little.
"""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from .harness.command import Parser
from .harness.device import Device, open_device
from .harness.timing import WARM_UP_CALLS, host_seconds
from .step.contenders import FUSEDOPT, PEERS, Contender
from .step.model import Model
from .step.steps import STEPS, Step
from .step.workloads import WORKLOADS, Workload

_ROUNDS = 5


class _Holder(nn.Module):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.params = nn.ParameterList(tensors)

    def forward(self, scale: torch.Tensor) -> torch.Tensor:
        return scale * torch.stack([param.square().sum() for param in self.params]).sum()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser("fusedopt.bench.sharded", __doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    options = parser.parse_args(arguments)
    device = open_device(options.device)

    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo"  # There is nobody else to reach.
    backend = "nccl" if options.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    try:
        _print_times(WORKLOADS[options.workload], device)
    finally:
        dist.destroy_process_group()


def _print_times(workload: Workload, device: Device) -> None:
    params = _sharded_params(workload, device.torch)
    peer = PEERS["torch-fused"]
    print(f"{workload.name}: {len(params)} DTensors on {device.torch}, torch {torch.__version__}")
    print(f"{'host ms':<12}{FUSEDOPT.name:>10}{peer.name:>13}{'ratio':>8}")
    for step in map(STEPS.__getitem__, ["adamw", "adamw-clip", "lamb"]):
        ours = _host_ms(FUSEDOPT, step, params, device)
        line = f"{step.name:<12}{ours:>10.3f}"
        if step.name in peer.steps[device.torch.type]:
            theirs = _host_ms(peer, step, params, device)
            line += f"{theirs:>13.3f}{ours / theirs:>8.2f}"
        print(line, flush=True)


def _sharded_params(workload: Workload, device: torch.device) -> list[torch.Tensor]:
    """With the gradients that FSDP2 itself leaves after a backward pass."""
    holder = _Holder(Model(workload, torch.float32, device, moving=False).params)
    fully_shard(holder, mesh=init_device_mesh(device.type, (1,)))
    holder(torch.ones((), device=device)).backward()  # On a GPU, FSDP2 needs an input.
    return list(holder.parameters())


def _host_ms(contender: Contender, step: Step, params: list[torch.Tensor], device: Device) -> float:
    take_step = contender.step_function(contender.build(params, step), step)
    for _ in range(WARM_UP_CALLS):
        take_step()
    return 1e3 * statistics.median(host_seconds(take_step, device) for _ in range(_ROUNDS))


if __name__ == "__main__":
    main()
