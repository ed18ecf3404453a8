import math

import pytest
import torch

from reference import OPTIMIZERS
from runs import give_grads, make_params


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"stochastic_rounding": True}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.float16, {"master_weights": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:no group has weight decay")
def test_a_weight_that_is_set_to_infinity_stays_there(device, kind, dtype, options):
    """As in a mask. The first step leaves remainders of both signs for the infinities to meet."""
    (p,) = make_params([1001], device, dtype)
    optimizer = kind([p], lr=1e-4, weight_decay=0, **options)
    give_grads([p])
    optimizer.step()
    p.data[0::3], p.data[1::3] = -math.inf, math.inf
    for _ in range(2):
        for values in (p, *optimizer.master_params()):
            assert (values[0::3] == -math.inf).all()
            assert (values[1::3] == math.inf).all()
            assert values[2::3].isfinite().all()
        optimizer.step()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_infinite_weight_stays_so_and_the_others_learn(device, optimizer):
    mask = torch.tensor([1.0, -torch.inf], device=device, requires_grad=True)
    mask.grad = torch.tensor([1.0, 0.0], device=device)
    optimizer([mask], lr=0.5).step()
    assert mask.tolist() == [pytest.approx(0.5, abs=0.01), -torch.inf]
