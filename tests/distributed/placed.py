"""Parameters placed by hand, each beside a whole twin that gets the same gradients."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torch.nn import Parameter

from fusedopt._distributed.dtensor import local


class Twins:
    """Each layout is (shape, mesh, placements); a mesh of None leaves the parameter plain."""

    def __init__(self, layouts, make_optimizer, dtype=torch.float32, device="cpu"):
        self.wholes = [Parameter(torch.randn(shape).to(device, dtype)) for shape, _, _ in layouts]
        self.params = [
            Parameter(spread(twin, mesh, placements))
            for twin, (_, mesh, placements) in zip(self.wholes, layouts, strict=True)
        ]
        self.optimizer, self.reference = make_optimizer(self.params), make_optimizer(self.wholes)

    def draw_gradients(self):
        for param, twin in zip(self.params, self.wholes, strict=True):
            twin.grad = torch.randn(twin.shape).to(twin)
            param.grad = spread_like(twin.grad, param)

    def step(self):
        self.optimizer.step()
        self.reference.step()

    def train(self, steps=3):
        for _ in range(steps):
            self.draw_gradients()
            self.step()
        return self

    def assert_equal(self):
        ours, theirs = self.optimizer, self.reference
        for weight, twin in zip(ours.master_params(), theirs.master_params(), strict=True):
            torch.testing.assert_close(local(weight), local(spread_like(twin, weight)))
        torch.testing.assert_close(ours.grad_norm, theirs.grad_norm)
        if hasattr(ours, "trust_ratios"):
            torch.testing.assert_close(ours.trust_ratios(), theirs.trust_ratios())


def spread(tensor, mesh, placements):
    """Every rank has the same `tensor`, so this needs no collective."""
    copy = tensor.detach().clone()
    return copy if mesh is None else distribute_tensor(copy, mesh, placements, src_data_rank=None)


def spread_like(tensor, model):
    if isinstance(model, DTensor):
        return spread(tensor, model.device_mesh, model.placements)
    return tensor.detach().clone()


def unevenly_summed(tensor, mesh):
    """`tensor` as a Partial DTensor whose terms differ from rank to rank."""
    share = (mesh.get_local_rank() + 1) / sum(range(mesh.size() + 1))
    return DTensor.from_local(share * tensor, mesh, [Partial()])


@contextmanager
def unchanged(optimizer):
    """Asserts that the block changes no bit of this rank's parameters or state."""

    def snapshot():
        params = [param for group in optimizer.param_groups for param in group["params"]]
        state = [value for entry in optimizer.state.values() for value in entry.values()]
        return [local(tensor).detach().clone() for tensor in params + state]

    before = snapshot()
    yield
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)


def all_reduces_in(call):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        call()
    return all_reduce.call_count
