"""The accuracy of the products. On the CPU, these tests force the fp16 that a GPU takes."""

from functools import partial

import pytest
import torch

import fusedopt
from fusedopt._muon import iteration, products, schedule
from optimizers.muon.exact import POLAR_EXPRESS, USUAL, error_of, first_update, orthogonal
from runs import give_grads

pytestmark = pytest.mark.needs_torch(2, 2)


@pytest.fixture(params=[torch.float16, torch.float32], autouse=True)
def _products_in(request, monkeypatch):
    monkeypatch.setattr(schedule, "dtype_on", lambda _: request.param)


def with_spectrum(values):
    def make(rows, columns):
        side = min(rows, columns)
        u, v = (torch.linalg.qr(torch.randn(each, side))[0] for each in (rows, columns))
        return (u * values(torch.arange(1.0, side + 1))) @ v.t()

    return make


INPUTS = {
    "gaussian": torch.randn,
    "1/k": with_spectrum(lambda k: 1 / k),
    "1/k^2": with_spectrum(lambda k: 1 / k**2),
    "exponential": with_spectrum(lambda k: (-10 * k / len(k)).exp()),
    "rank 1": with_spectrum(lambda k: k == 1),
    "rank 8": with_spectrum(lambda k: k <= 8),
    "ones": torch.ones,
    "one row": lambda rows, columns: torch.randn(rows, columns) * torch.eye(rows)[:, :1],
    "one element": lambda rows, columns: torch.eye(rows)[:, :1] * torch.eye(columns)[:1],
}


def check(gradient, steps=USUAL, margin=1.0, **options):
    exact = orthogonal(gradient, steps, margin)
    gain = max(1, gradient.shape[0] / gradient.shape[1]) ** 0.5
    ours = first_update(partial(fusedopt.Muon, **options), gradient) / gain
    torchs = error_of(orthogonal(gradient, steps, margin, torch.bfloat16), exact)
    assert error_of(ours, exact) <= max(0.04, torchs)
    wide = ours if len(ours) <= ours.shape[1] else ours.t()
    assert torch.linalg.eigvalsh((wide @ wide.t()).cpu())[-1] <= 1.25**2


@pytest.mark.parametrize("shape", [(64, 64), (48, 200), (200, 48), (16, 1024)], ids=str)
@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("is_polar", [False, True])
def test_it_is_no_less_accurate_than_torchs(device, name, shape, is_polar):
    gradient = INPUTS[name](*shape).to(device)
    check(gradient, POLAR_EXPRESS, 1.02, ns_coefficients="polar_express") if is_polar else check(
        gradient
    )


@pytest.mark.parametrize("shape", [(4, 64), (8, 1024)], ids=str)
def test_and_on_thin_matrices_that_are_nearly_of_rank_1(device, shape):
    for _ in range(40):
        noise = 10 ** (-2 * torch.rand(1)) * torch.randn(shape)
        check((torch.randn(shape[0], 1) * torch.randn(shape[1]) + noise).to(device))


@pytest.mark.parametrize("shape", [(200, 200), (150, 400), (400, 150)], ids=str)
@pytest.mark.parametrize("name", ["gaussian", "1/k^2", "rank 1"])
def test_and_so_it_is_in_bands(device, monkeypatch, name, shape):
    monkeypatch.setattr(products, "_BANDED_FROM", 100)
    check(INPUTS[name](*shape).to(device))


@pytest.mark.parametrize("shape", [(200, 200), (150, 400)], ids=str)
@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("banded_from", [100, 2048])
def test_and_where_no_square_is_copied(device, monkeypatch, name, shape, banded_from):
    monkeypatch.setattr(iteration, "_DEAR_TO_COPY", 100)
    monkeypatch.setattr(products, "_BANDED_FROM", banded_from)
    check(INPUTS[name](*shape).to(device))


@pytest.mark.parametrize("triple", [(1.5, -0.5, 0.0), (1.5, -0.5, 1e-4), (1.875, -1.25, 0.375)])
def test_and_with_little_or_no_fifth_power(device, monkeypatch, triple):
    monkeypatch.setattr(iteration, "_DEAR_TO_COPY", 100)
    check(torch.randn(150, 400, device=device), 5 * [triple], ns_coefficients=triple)


@pytest.mark.parametrize("banded_from", [100, 2048])
def test_matrices_of_several_shapes_share_their_products(device, monkeypatch, banded_from):
    monkeypatch.setattr(products, "_BANDED_FROM", banded_from)
    shapes = [(136, 400), (400, 136), (136, 136), (136, 400), (2, 300, 136), (40, 136)]
    params = [torch.zeros(shape, device=device) for shape in shapes]
    give_grads(params)
    fusedopt.Muon(params, 1.0, 0.0).step()
    for param in params:
        gain = max(1, param.shape[-2] / param.shape[-1]) ** 0.5
        assert error_of(-param / gain, orthogonal(param.grad)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3072, 768), (2048, 4096)], ids=str)
@pytest.mark.parametrize("name", ["gaussian", "1/k", "1/k^2", "rank 1", "ones"])
def test_and_at_the_sizes_of_real_models(name, shape):
    with torch.device("cuda"):
        gradient = INPUTS[name](*shape)
    check(gradient)


@pytest.mark.parametrize("size", [0, 1e-44, 1e-30, 1e-20, 1e-9, 1e15, 1e25, 3e38])
@pytest.mark.parametrize("eps", [1e-7, 0.0])
def test_no_size_of_gradient_gives_a_nan_or_a_large_step(device, size, eps):
    gradient = size * (2 * torch.rand(20, 70, device=device) - 1)
    assert first_update(partial(fusedopt.Muon, eps=eps), gradient).abs().max() < 1
