"""Follows the cases in tests/data/peer-trajectories.json, and records them anew.

Arguments: a JSON file to write, then the ops whose cases to record. To add a case, list it in the
data file with no "final", and take that from the file that this writes under DeepSpeed's own ops.
"""

import importlib
import json
import sys
from pathlib import Path

import torch

from fusedopt.deepspeed._contracts import CONTRACTS

PEERS = json.loads((Path(__file__).parents[2] / "data" / "peer-trajectories.json").read_text())
_BY_NAME = {f"deepspeed.{contract.optimizer}": contract for contract in CONTRACTS}
CASES = [
    (case, _BY_NAME[name]) for case in PEERS["cases"] if (name := case["optimizer"]) in _BY_NAME
]


def tensors(lists, device):
    return [torch.tensor(x, device=device).view(shape) for x, shape in zip(lists, PEERS["shapes"])]


def follow(case, contract, device, step=lambda optimizer: optimizer.step()):
    """Returns the final weights. The tensor that the case calls "idle" gets zero gradients."""
    kind = getattr(importlib.import_module(f"deepspeed.{contract.caller}"), contract.optimizer)
    device = device if contract.on_gpu else "cpu"
    params = tensors(PEERS["initial"], device)
    optimizer = kind(params, **case["kwargs"])
    for grads in PEERS["grads"]:
        for number, (param, grad) in enumerate(zip(params, tensors(grads, device))):
            param.grad = grad.zero_() if number == case.get("idle") else grad
        step(optimizer)
    return params


def main(output, *ops):
    recorded = []
    for case, contract in CASES:
        if contract.op in ops and (torch.cuda.is_available() or not contract.on_gpu):
            final = [p.flatten().tolist() for p in follow(case, contract, "cuda")]
            recorded.append({**case, "final": [[float(f"{x:.9g}") for x in p] for p in final]})
    Path(output).write_text(json.dumps(recorded))


if __name__ == "__main__":
    main(*sys.argv[1:])
