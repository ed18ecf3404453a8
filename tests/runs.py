"""Makes the parameters and gradients of a test's run, steps it, and records what it leaves."""

import contextlib
import io
import warnings
from functools import partial

import torch

from fusedopt._compat import RELEASE

SHAPES = [(), (7,), (33, 65), (3, 4100), (40000,)]


def make_params(shapes, device, dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def clones(params, dtype=None):
    return [p.detach().to(dtype or p.dtype, copy=True).requires_grad_() for p in params]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_grads(*models):
    """The same random gradients for each list of parameters, exact in every dtype among them."""
    for params in zip(*models):
        grad = torch.randn_like(min(params, key=lambda p: p.element_size()))
        for p in params:
            p.grad = torch.empty_like(p).copy_(grad)


def step_together(*optimizers, steps=3):
    for _ in range(steps):
        give_grads(*map(params_of, optimizers))
        for optimizer in optimizers:
            optimizer.step()


def pushed(optimizer, gradient=1.0, steps=1):
    """Steps with that value in every element of every gradient."""
    for _ in range(steps):
        for p in params_of(optimizer):
            p.grad = torch.full_like(p, gradient)
        optimizer.step()
    return optimizer


def ones(dtype=torch.float32, length=256, device="cpu"):
    return [torch.ones(length, dtype=dtype, device=device, requires_grad=True)]


def stepped(optimizer):
    step_together(optimizer, steps=1)
    return optimizer


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    # With weights_only, torch 1.13 cannot read a float.
    return torch.load(file, map_location="cpu", weights_only=RELEASE >= (2, 0))


assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)
assert_same_values = partial(assert_same, check_device=False)


def snapshot(optimizer):
    """Every bit of the parameters and their state."""
    entries = [{"param": p, **optimizer.state.get(p, {})} for p in params_of(optimizer)]
    return [{key: _bits(value) for key, value in entry.items()} for entry in entries]


def _bits(value):
    if not isinstance(value, torch.Tensor):
        return value
    flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return (
        value.dtype,
        value.shape,
        flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes(),
    )


@contextlib.contextmanager
def warnings_about(text):
    """Records these alone: the garbage collector can bring another test's at any moment."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", f".*{text}")
        yield seen
