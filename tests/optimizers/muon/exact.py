"""Muon's rule in float64."""

import torch

USUAL = [(3.4445, -4.775, 2.0315)] * 5
POLAR_EXPRESS = [
    (8.156555, -22.483293, 15.878770),
    (4.042930, -2.808917, 0.500018),
    (3.891668, -2.772484, 0.506065),
    (3.285754, -2.368129, 0.464490),
    (2.346541, -1.709783, 0.423236),
]


def orthogonal(x, steps=USUAL, margin=1.0, dtype=torch.float64):
    """Over the last two axes. In bf16 it rounds as torch.optim.Muon does."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonal(x.mT, steps, margin, dtype).mT
    shape, x = x.shape, x.to(dtype).reshape(-1, *x.shape[-2:])
    x = x / (margin * x.norm(dim=(1, 2), keepdim=True)).clamp(min=1e-7)
    for a, b, c in steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(shape).double()


def error_of(actual, exact):
    return float((actual.detach().double() - exact).norm() / exact.norm())


def first_update(make, gradient):
    """How far a step at the rate 1 moves weights of zero, laid out like the gradient."""
    p = torch.zeros_like(gradient)
    p.grad = gradient
    make([p], lr=1.0, weight_decay=0.0).step()
    return -p
