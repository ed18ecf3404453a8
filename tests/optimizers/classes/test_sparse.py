"""Adagrad's sparse gradients."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedopt
from runs import snapshot

LOOKUPS = [1, 3, 3], [3, 7], [], [9, 0]


def train(table, optimizer, scale=1.0):
    for rows in LOOKUPS:
        optimizer.zero_grad()
        rows = torch.tensor(rows, dtype=torch.int64, device=table.weight.device)
        (table(rows) * scale).sum().backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    "options", [{}, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}, {"maximize": True}]
)
def test_it_gives_torchs_result(device, options):
    ours = torch.nn.Embedding(10, 4, sparse=True, device=device)
    theirs = copy.deepcopy(ours)
    train(ours, fusedopt.Adagrad(ours.parameters(), lr=0.1, **options))
    train(theirs, torch.optim.Adagrad(theirs.parameters(), lr=0.1, foreach=False, **options))
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"max_grad_norm": 0.5}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.float16, {"master_weights": True, "state_device": "cpu"}),
        pytest.param(
            torch.float32, {"step_in_backward": True}, marks=pytest.mark.needs_torch(2, 1)
        ),
    ],
)
def test_it_equals_the_dense_step_with_every_option(device, dtype, options):
    sparse = torch.nn.Embedding(10, 4, sparse=True, device=device, dtype=dtype)
    dense = copy.deepcopy(sparse)
    dense.sparse = False
    runs = [train(t, fusedopt.Adagrad(t.parameters(), lr=0.1, **options)) for t in (sparse, dense)]
    assert snapshot(runs[0]) == snapshot(runs[1])


def test_a_gradient_that_is_not_finite_skips_the_step(device):
    table = torch.nn.Embedding(10, 4, sparse=True, device=device)
    before = table.weight.clone()
    optimizer = train(table, fusedopt.Adagrad(table.parameters(), max_grad_norm=1.0), torch.nan)
    assert torch.equal(table.weight, before)
    assert optimizer.skipped_steps == 3


def test_no_operation_makes_a_tensor_the_size_of_the_table():
    table, sizes = torch.nn.Embedding(100_000, 4, sparse=True), []
    optimizer = fusedopt.Adagrad(table.parameters())
    own = {t.data_ptr() for t in (table.weight, optimizer.state[table.weight]["sum"])}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            is_dense = torch.is_tensor(result) and not (result.is_sparse or result.is_meta)
            # In torch 1.13 the profiler's handle is a tensor too.
            if is_dense and result.data_ptr() not in own and "profiler" not in str(function):
                sizes.append(result.numel())
            return result

    table(torch.tensor([5, 77])).sum().backward()
    with Watch():
        optimizer.step()
    assert max(sizes) == 8


def test_weight_decay_is_refused_as_in_torch():
    table = torch.nn.Embedding(10, 4, sparse=True)
    with pytest.raises(RuntimeError, match="sparse, and weight_decay"):
        train(table, fusedopt.Adagrad(table.parameters(), weight_decay=0.1))


@pytest.mark.parametrize("kind", [fusedopt.SGD, fusedopt.Adagrad])
@pytest.mark.parametrize("is_other_sparse", [False, True])
def test_a_parameter_that_shares_memory_is_refused_here_too(device, kind, is_other_sparse):
    first = torch.zeros(4, 2, device=device)
    second, grad = first.detach(), torch.ones_like(first)
    first.grad, second.grad = grad.to_sparse(1), grad.to_sparse(1) if is_other_sparse else grad
    with pytest.raises(RuntimeError, match="shares memory"):
        kind([first, second]).step()
    assert not first.any()


def test_and_so_is_one_whose_own_elements_overlap(device):
    param = torch.zeros(1, 2, device=device).expand(4, 2)
    param.grad = torch.ones(4, 2, device=device).to_sparse(1)
    with pytest.raises(RuntimeError, match="overlap in memory"):
        fusedopt.SGD([param]).step()
