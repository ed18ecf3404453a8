"""Accelerate with fusedopt: accelerate launch examples/with_accelerate.py"""

from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from gpt import GPT, SIZES
from torch.utils.data import DataLoader, TensorDataset

import fusedopt


def train(accelerator: Accelerator, steps: int = 60) -> list[float]:
    torch.manual_seed(0)
    model = GPT(SIZES["tiny"])
    # In place of accelerator.clip_grad_norm_. It acts once per accumulated step, after unscaling.
    optimizer = fusedopt.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)
    excerpts = torch.tensor(list(topics["types"].encode())).unfold(0, 65, 8)
    loader = DataLoader(TensorDataset(excerpts), batch_size=4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    losses = []
    for _, (tokens,) in zip(range(steps), loader):
        with accelerator.accumulate(model):
            loss = model(tokens)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    accelerator = Accelerator(gradient_accumulation_steps=2)
    losses = train(accelerator)
    accelerator.print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    accelerator.end_training()
