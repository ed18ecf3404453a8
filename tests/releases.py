"""Records what a release computes and stores, for later ones to be held to.

    FUSEDOPT_CPU_ISA=baseline python tests/releases.py bits|pickles|distributed FOLDER

Inputs come from integer arithmetic, so that they do not depend on torch's generators.
"""

import contextlib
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
    "Lion": {"weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "apex.FusedAdam": {"bias_correction": False},
    "apex.FusedLAMB": {"grad_averaging": False},
}
_BF16_MOMENTS = {"state_dtype": torch.bfloat16}
_INT8 = {"state_dtype": "int8"}
_MASTER24 = {"master_weights": True, "master_bits": 24}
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
    "bfloat16 master24": _MASTER24,
    "bfloat16 master24 stochastic": {**_MASTER24, "stochastic_rounding": True},
    "float32 int8": _INT8,
    "bfloat16 int8 stochastic": {**_INT8, "stochastic_rounding": True},
    "bfloat16 int8 master24": {**_INT8, **_MASTER24},
    "bfloat16 int8 master24 stochastic": {**_INT8, **_MASTER24, "stochastic_rounding": True},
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
    # The releases rounded to the nearest unless they were asked otherwise.
    options = {**RULES[rule], **({} if home else {"stochastic_rounding": False}), **LAYOUTS[layout]}
    return advance(kind(params, lr=0.01, **options), range(3))


def digest(optimizer):
    """Of every bit of the parameters and their state."""
    total = hashlib.sha256()
    for p in optimizer.param_groups[0]["params"]:
        for key, value in sorted({"": p, **optimizer.state[p]}.items()):
            flat = torch.as_tensor(value, dtype=torch.float32 if key == "step" else None)
            flat = flat.detach().cpu().contiguous().reshape(-1)
            total.update(flat.view(torch.uint8).numpy().tobytes())
    return total.hexdigest()[:16]


def bits(device="cpu", lengths=(5, 4099, 40_001)):
    warnings.filterwarnings("ignore", "in float16 the second moment")
    return {
        f"{rule}, {layout}": digest(trained(rule, layout, lengths, device))
        for rule, layout in itertools.product(RULES, LAYOUTS)
        if "apex" not in rule or not LAYOUTS[layout]
        if "int8" not in layout or rule in ("Adam", "AdamW", "LAMB")
    }


def record_pickles(folder):
    for rule in RULES.keys() - {"AdamW amsgrad"}:
        layout = "bfloat16 int8 master24 stochastic" if rule == "AdamW" else "bfloat16 master"
        optimizer = trained(rule, "float32" if "apex" in rule else layout, [5, 9])
        stored = pickle.dumps(optimizer)
        after = advance(optimizer, [3]).master_params()
        record = {"pickle": stored, "next_masters": [master.tolist() for master in after]}
        Path(folder, f"{rule}.pickle").write_bytes(pickle.dumps(record))


def model_and_optimizer():
    """For a checkpoint of torch.distributed.checkpoint's, which is strict about keys and types."""
    model = torch.nn.ParameterList([values(200, 0, torch.bfloat16, "cpu")])
    options = {"master_weights": True, "master_bits": 32, **_INT8}
    return model, fusedopt.AdamW(model.parameters(), lr=0.01, **options)


def record_distributed(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = model_and_optimizer()
    weights, moments = get_state_dict(model, advance(optimizer, range(3)))
    with contextlib.chdir(folder):  # Its metadata has the path.
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="distributed")
    after = advance(optimizer, [3]).master_params()[0].tolist()
    Path(folder, "distributed", "next_masters.json").write_text(json.dumps(after) + "\n")


def record_bits(folder):
    Path(folder, "bits.json").write_text(json.dumps(bits(), indent=1) + "\n")


if __name__ == "__main__":
    _, what, folder = sys.argv
    globals()[f"record_{what}"](folder)
