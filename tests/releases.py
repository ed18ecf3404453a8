"""Records what a release computes and stores, for later ones to be held to.

    FUSEDOPT_CPU_ISA=baseline python tests/releases.py bits|pickles FOLDER

Inputs come from integer arithmetic, so that they do not depend on torch's generators.
"""

import hashlib
import itertools
import json
import pickle
import sys
import warnings
from pathlib import Path

import torch

import fusedopt

RULES = {
    "Adam": {"weight_decay": 0.1},
    "AdamW": {"max_grad_norm": 1.0},
    "AdamW amsgrad": {"amsgrad": True, "maximize": True},
    "LAMB": {},
    "apex.FusedAdam": {"bias_correction": False},
    "apex.FusedLAMB": {"grad_averaging": False},
}
_BF16_MOMENTS = {"state_dtype": torch.bfloat16}
LAYOUTS = {
    "float32": {},
    "float64": {},
    "complex64": {},
    "bfloat16": {},
    "float16": {},
    "float32 strided": {},
    "float32 bf16-moments": _BF16_MOMENTS,
    "float32 bf16-moments stochastic": {**_BF16_MOMENTS, "stochastic_rounding": True},
    "float32 fp16-moments": {"state_dtype": torch.float16},
    "bfloat16 stochastic": {"stochastic_rounding": True, "seed": 7},
    "bfloat16 float32-moments": {"state_dtype": torch.float32},
    "bfloat16 master": {"master_weights": True},
    "bfloat16 master bf16-moments": {**_BF16_MOMENTS, "master_weights": True},
    "bfloat16 master bf16-moments stochastic": {
        **_BF16_MOMENTS,
        "master_weights": True,
        "stochastic_rounding": True,
    },
    "float16 master": {"master_weights": True},
}


def values(length, salt, dtype, device):
    scrambled = (torch.arange(2 * length) + 977 * salt) ** 2 * 40503 % 65521
    reals = (scrambled - 32760).double() / 16384
    chosen = torch.view_as_complex(reals.view(-1, 2)) if dtype.is_complex else reals[:length]
    return chosen.to(dtype).to(device)


def advance(optimizer, steps):
    for step in steps:
        for p in optimizer.param_groups[0]["params"]:
            p.grad = values(p.numel(), step + 1, p.dtype, p.device)
        optimizer.step()
    return optimizer


def trained(rule, layout, lengths, device="cpu"):
    dtype = getattr(torch, layout.split()[0])
    gap = 2 if "strided" in layout else 1
    params = [values(gap * n, 0, dtype, device)[::gap].requires_grad_() for n in lengths]
    home, _, name = rule.split()[0].rpartition(".")
    kind = getattr(fusedopt.apex if home else fusedopt, name)
    return advance(kind(params, lr=0.01, **RULES[rule], **LAYOUTS[layout]), range(3))


def digest(optimizer):
    """Of every bit of the parameters and their state."""
    total = hashlib.sha256()
    for p in optimizer.param_groups[0]["params"]:
        for _, tensor in sorted({"": p, **optimizer.state[p]}.items()):
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            total.update(flat.view(torch.uint8).numpy().tobytes())
    return total.hexdigest()[:16]


def bits(device="cpu", lengths=(5, 4099, 40_001)):
    warnings.filterwarnings("ignore", "in float16 the second moment")
    return {
        f"{rule}, {layout}": digest(trained(rule, layout, lengths, device))
        for rule, layout in itertools.product(RULES, LAYOUTS)
        if "apex" not in rule or not LAYOUTS[layout]
    }


def record_pickles(folder):
    for rule in RULES.keys() - {"AdamW amsgrad"}:
        optimizer = trained(rule, "float32" if "apex" in rule else "bfloat16 master", [5, 9])
        stored = pickle.dumps(optimizer)
        after = advance(optimizer, [3]).master_params()
        record = {"pickle": stored, "next_masters": [master.tolist() for master in after]}
        Path(folder, f"{rule}.pickle").write_bytes(pickle.dumps(record))


if __name__ == "__main__":
    _, what, folder = sys.argv
    if what == "pickles":
        record_pickles(folder)
    else:
        Path(folder, "bits.json").write_text(json.dumps(bits(), indent=1) + "\n")
