"""Fine-tunes a pretrained model at a small learning rate, in each precision beside float32.

    python examples/small_updates.py distilbert/distilgpt2

Every run starts from the same bf16 values and computes in float32, so only the storage differs.
It prints each run's loss on held-out text, how far the weights of the model's norms moved along the
way that they went in float32, and how many never moved. docs/precision.md has the results.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedopt

_LEAN = {"master_weights": True, "master_bits": 24, "state_dtype": "int8"}
_NEAREST = {"stochastic_rounding": False}
RUNS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "bf16, rounded to the nearest": (torch.bfloat16, _NEAREST),
    "32-bit master weights": (torch.bfloat16, {"master_weights": True}),
    "24-bit weights, 8-bit moments": (torch.bfloat16, _LEAN),
    "the same, rounded to the nearest": (torch.bfloat16, {**_LEAN, **_NEAREST}),
}
HELD_OUT = 4  # Batches.


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=60, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=1e-5, help="default: %(default)s")
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model = model.to(device, torch.float32).eval()  # No dropout, so that the runs can be compared.
    text = "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    excerpts = torch.tensor(tokens, device=device).unfold(0, 64, 64)
    order = torch.randperm(len(excerpts), generator=torch.Generator().manual_seed(0))
    batches = excerpts[order].split(2)[: HELD_OUT + options.steps]

    print(f"{'Before training':34} loss {held_out_loss(model, batches):.3f}")
    exact = None
    for name, (dtype, storage) in RUNS.items():
        tuned = copy.deepcopy(model)
        moved = train(tuned, batches[HELD_OUT:], dtype, lr=options.lr, **storage)
        exact = moved if exact is None else exact
        share, frozen = moved @ exact / (exact @ exact), (moved == 0).float().mean()
        loss = held_out_loss(tuned, batches)
        print(f"{name:34} loss {loss:.3f}, norms moved {share:.0%}, {frozen:.0%} unchanged")


def train(model: Any, batches: Sequence[Tensor], dtype: torch.dtype, **options: Any) -> Tensor:
    """Returns how the weights of the norms changed."""
    names, params = zip(*model.named_parameters())
    stored = [param.detach().to(dtype, copy=True) for param in params]
    optimizer = fusedopt.AdamW(stored, max_grad_norm=1.0, **options)

    def norms() -> Tensor:
        named = zip(names, optimizer.master_params())
        return torch.cat([w for name, w in named if w.dim() == 1 and name.endswith("weight")])

    start = norms()
    for batch in batches:
        grads = torch.autograd.grad(model(batch, labels=batch).loss, params)
        for weight, grad in zip(stored, grads):
            weight.grad = grad.to(dtype)
        optimizer.step()
        for param, weight in zip(params, stored):
            param.detach().copy_(weight)
    return norms() - start


@torch.no_grad()
def held_out_loss(model: Any, batches: Sequence[Tensor]) -> float:
    batch = torch.cat(list(batches[:HELD_OUT]))
    return float(model(batch, labels=batch).loss)


if __name__ == "__main__":
    main()
