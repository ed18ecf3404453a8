"""What runs between Muon's products: our kernels for fp16 on a GPU, and torch's otherwise."""

import pytest
import torch

from fusedopt._engine import normalizing, reflecting

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)


def run(calls):
    for call in calls:
        call()


@pytest.mark.parametrize("shape", [(1, 4), (3, 5), (32, 32), (36, 29), (130, 258)], ids=str)
def test_each_matrix_is_scaled_by_its_own_norm(device, dtype, shape):
    source = torch.randn(5, *shape, device=device)
    norms = torch.tensor([3.0, 0.01, torch.inf, 500.0, torch.nan], device=device)
    scales = torch.tensor([64 / 3, 64 / 0.5, 0, 64 / 500, torch.nan], device=device)
    out = torch.full((6, *shape), 7, dtype=dtype, device=device)
    run(normalizing(out[:5], source, norms, 0.5, 64.0))
    expected = (source * scales.view(5, 1, 1)).to(dtype)
    torch.testing.assert_close(out[:5], expected, equal_nan=True)
    assert (out[5] == 7).all()


@pytest.mark.parametrize(
    ("side", "band"), [(128, 128), (128, 64), (136, 128), (200, 64), (150, 128), (1000, 256)]
)
@pytest.mark.parametrize("copies", [False, True])
def test_bands_become_symmetric_matrices(device, dtype, side, band, copies):
    squares, copy = torch.randn(2, 4, side, side, device=device).to(dtype)
    before, copy_before = squares.clone(), copy.clone()
    run(reflecting(squares[:3], band, copy[:3] if copies else None))
    bands = torch.arange(side, device=device) // band * band
    is_known = torch.arange(side, device=device) >= bands[:, None]
    assert torch.equal(squares[:3], torch.where(is_known, before, before.mT)[:3])
    assert torch.equal(copy[:3, is_known], (before if copies else copy_before)[:3, is_known])
    assert torch.equal(squares[3], before[3])
    assert torch.equal(copy[3], copy_before[3])
