"""A small transformer whose sizes split unevenly, and leave some ranks with empty shards."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional

import fusedopt

VOCABULARY, WIDTH, CONTEXT, BATCH = 23, 10, 8, 12
MAX_GRAD_NORM = 0.1  # Below the norm of every step, so that clipping acts.

OPTIMIZERS = {
    "adamw": partial(fusedopt.AdamW, lr=3e-3),
    # Adam all but ignores the scale of the gradients unless eps is near it.
    "adamw-clip": partial(fusedopt.AdamW, lr=3e-3, eps=1e-3, max_grad_norm=MAX_GRAD_NORM),
    "lamb": partial(fusedopt.LAMB, lr=1e-2, eps=1e-3, max_grad_norm=MAX_GRAD_NORM),
    "sgd-ema": partial(
        fusedopt.SGD, lr=0.1, momentum=0.9, ema_decay=0.5, max_grad_norm=MAX_GRAD_NORM
    ),
    "adagrad": partial(fusedopt.Adagrad, lr=1e-2, eps=1e-3, max_grad_norm=MAX_GRAD_NORM),
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        # A key's bias has no gradient but rounding noise, which Adam would blow up.
        self.attention = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 14), nn.Linear(14, WIDTH)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        query, key, value = self.attention(self.attention_norm(x)).chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return x + self.gain * self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embedding(tokens[:, :-1])))
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def sharded(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def in_groups(model):
    """Matrices, which decay, and the rest."""
    params = list(model.parameters())
    return [
        {"params": [param for param in params if param.ndim > 1], "weight_decay": 0.1},
        {"params": [param for param in params if param.ndim <= 1], "weight_decay": 0.0},
    ]


def batch(step, share=(0, 1), device="cpu"):
    """`share` is this rank's number and the count of those that split the batch."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(VOCABULARY, (BATCH, CONTEXT + 1), generator=generator)
    return tokens.chunk(share[1])[share[0]].to(device)


def own_share():
    return dist.get_rank(), dist.get_world_size()


def train(model, optimizer, steps=range(4), share=(0, 1), device="cpu"):
    for step in steps:
        model(batch(step, share, device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def state_of(model, optimizer, **options):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(["model_state_dict", "optim_state_dict"], states, strict=True))


def load(model, optimizer, folder, **options):
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder, **options)
    set_state_dict(model, optimizer, **state)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_run(optimizer, reference, tolerance=1e-5):
    """Compares the weights, and the norms that the last step reported."""

    def weights(run):
        return [whole(weight) for weight in run.master_params()]

    check = partial(torch.testing.assert_close, check_device=False)
    check(weights(optimizer), weights(reference), rtol=0, atol=tolerance)
    check(optimizer.grad_norm, reference.grad_norm, rtol=tolerance, atol=0)
    if isinstance(reference, fusedopt.LAMB):
        # A ratio divides by the update's norm. Where the update all but cancels, as a gain's does
        # here, the ratio magnifies the rounding of torch's gradients, which differs between CPUs.
        update_sizes = [run.trust_ratios().reciprocal() for run in (optimizer, reference)]
        check(*update_sizes, rtol=tolerance, atol=tolerance)
