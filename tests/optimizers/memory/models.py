"""A small model with tied, frozen and unused parameters, and twins that train alike."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedopt

LEAN = {"state_dtype": "int8", "master_weights": True, "master_bits": 24}


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant  # None does not checkpoint.
        self.first, self.last, self.unused, self.frozen = (nn.Linear(48, 48) for _ in range(4))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(48, 300), nn.Tanh(), nn.Linear(300, 48)) for _ in range(3)
        )
        self.last.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        x = self.first(torch.randn(4, 48, generator=generator).to(self.first.weight))
        for block in self.blocks:
            if self.reentrant is None:
                x = x + block(x)
            else:
                x = x + checkpoint(block, x, use_reentrant=self.reentrant)
        return self.last(self.frozen(x)).float().square().mean()


def made(kind, model, **options):
    params = list(model.parameters())
    groups = [{"params": params[::2], "weight_decay": 0.1}, {"params": params[1::2], "lr": 0.02}]
    options.setdefault("max_grad_norm", None)
    return kind(groups, lr=0.01, **options)


def twins(model, kind=fusedopt.AdamW, shared=None, **only_first):
    """Pairs of a model and its optimizer."""
    other, shared = copy.deepcopy(model), shared or {}
    return (model, made(kind, model, **shared, **only_first)), (other, made(kind, other, **shared))


def train(model, optimizer, steps=range(3)):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
