"""Memory over long runs and many tensors. The benchmark shows how time grows."""

import ctypes
import gc
import sys

import pytest
import torch

import fusedopt
from reference import checked_step, run_checked
from runs import give_grads, make_params

LIBC = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ["a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h"]
    ]


def memory_in_use(device):
    """Python's blocks, malloc's bytes and the GPU allocator's bytes."""
    if device == "cuda":
        torch.cuda.synchronize()
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    info = LIBC.mallinfo2()
    on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
    return sys.getallocatedblocks(), info.used + info.mapped, on_gpu


@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB])
@pytest.mark.slow
def test_20000_steps_with_new_gradients_do_not_grow(device, optimizer):
    params = make_params([10, 300, 5000], device)
    optimizer = optimizer(params, max_grad_norm=1.0)

    def train(steps):
        for _ in range(steps):
            for p in params:
                p.grad = torch.ones_like(p)
            optimizer.step()
        return memory_in_use(device)

    before, after = train(1000), train(20_000)
    blocks, host_bytes, gpu_bytes = (b - a for a, b in zip(before, after))
    # The smallest leak per step would be 20,000 blocks or 640,000 bytes.
    assert blocks < 1000
    assert host_bytes < 200_000
    assert gpu_bytes == 0


@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB])
@pytest.mark.slow
def test_more_tensors_than_16_bits_count_are_all_updated(device, optimizer):
    flat, grads = torch.ones(2, 2**16 + 99, 4, device=device)
    params = list(flat.unbind())
    for p, grad in zip(params, grads.unbind()):
        p.grad = grad
    optimizer(params, lr=0.5, weight_decay=0.0).step()
    torch.testing.assert_close(flat, torch.full_like(flat, 0.5), atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB])
def test_a_step_allocates_nothing_the_size_of_a_tensor(optimizer):
    params = make_params([(8192, 8192), (2048, 2048)], "cuda")
    optimizer = optimizer(params, max_grad_norm=1.0)
    for p in params:
        p.grad = torch.randn_like(p).t()
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra < 0.001 * sum(p.nbytes for p in params)


def test_running_out_of_memory_for_state_leaves_the_optimizer_usable(device, monkeypatch):
    params = make_params([100, 100, 100], device)
    optimizer = fusedopt.AdamW(params)
    give_grads(params)
    zeros_like, budget = torch.zeros_like, iter(range(3))

    def scarce(*arguments, **options):
        if next(budget, None) is None:
            return torch.empty(2**50, device=device)
        return zeros_like(*arguments, **options)

    before = [p.clone() for p in params]
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros_like", scarce)
        with pytest.raises(RuntimeError, match="memory"):
            optimizer.step()
    assert not optimizer.state
    assert all(map(torch.equal, params, before))
    checked_step(optimizer)
    run_checked(optimizer)
