"""Parameters that share memory are refused, whatever their strides and whenever they turn up."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedopt
from fusedopt._compat import STORAGE_METHOD
from reference import OPTIMIZERS, run_checked
from runs import give_grads, snapshot, stepped

SHAPE = (4, 4, 8)
SLICES = st.builds(
    lambda start, length, step: slice(start, start + length, step),
    st.integers(0, 3),
    st.integers(0, 4),
    st.integers(1, 3),
)
VIEWS = st.tuples(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.tuples(SLICES, SLICES, SLICES),
    st.permutations(range(3)),
)


@settings(max_examples=200)
@given(views=st.lists(VIEWS, min_size=2, max_size=4))
def test_views_are_refused_exactly_if_they_share_a_byte(device, views):
    base = torch.zeros(SHAPE, device=device)
    numbers = torch.arange(4 * base.numel())
    params, bytes_of = [], []
    for dtype, slices, order in views:
        params.append(base.view(dtype)[slices].permute(order))
        each_byte = numbers.view(*SHAPE[:2], -1, params[-1].element_size())
        bytes_of.append(set(each_byte[slices].flatten().tolist()))
    optimizer = fusedopt.Lion(params)
    give_grads(params)
    pairs = [(a, b) for a in range(len(views)) for b in range(len(views)) if a != b]
    culprits = [
        rf"parameter {a} .* with parameter {b} " for a, b in pairs if bytes_of[a] & bytes_of[b]
    ]
    if culprits:
        with pytest.raises(RuntimeError, match="|".join(culprits)):
            optimizer.step()
        assert not base.any()
    else:
        optimizer.step()
        assert all(p.all() for p in params)


def test_channels_last_views(device):
    base = torch.ones(4, 3, 2, 2, device=device).to(memory_format=torch.channels_last)
    run_checked(fusedopt.AdamW([base[:2], base[2:]]))
    give_grads(params := [base[:3], base[2:]])
    with pytest.raises(RuntimeError, match="shares memory"):
        fusedopt.AdamW(params).step()


def test_a_thousand_columns_of_one_matrix(device):
    matrix = torch.zeros(1000, 1000, device=device)
    give_grads(columns := list(matrix.unbind(1)))
    fusedopt.Lion(columns).step()
    assert torch.equal(matrix.sign(), -torch.stack([p.grad for p in columns], 1).sign())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_alias_that_gets_its_first_gradient_later(device, kind):
    base = torch.ones(8, device=device)
    first, second = base[:6], base[5:]
    optimizer = kind([first, second])
    give_grads([first])
    optimizer.step()
    first.grad = None
    give_grads([second])
    before = snapshot(optimizer)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="shares memory"):
            optimizer.step()
    assert snapshot(optimizer) == before


def test_an_alias_in_a_later_group_and_after_loading():
    first = torch.ones(4)
    optimizer = stepped(fusedopt.AdamW([first]))
    optimizer.add_param_group({"params": [first.detach()]})
    with pytest.raises(RuntimeError, match="shares memory"):
        stepped(optimizer)

    source = stepped(fusedopt.AdamW([{"params": [torch.ones(4)]} for _ in range(2)]))
    optimizer.load_state_dict(source.state_dict())
    with pytest.raises(RuntimeError, match="shares memory"):
        optimizer.step()


def test_idle_parameters_whose_storage_is_freed_share_nothing(device):
    *idle, late = [torch.ones(8, device=device)[4:] for _ in range(3)]
    optimizer = fusedopt.AdamW([*idle, late])
    give_grads(idle)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    for p in idle:
        getattr(p, STORAGE_METHOD)().resize_(0)
    give_grads([late])
    optimizer.step()
    assert (late != 1).all()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("offset", [0, 3])
def test_weights_that_are_tied_after_the_first_step(device, kind, offset):
    base = torch.ones(12, device=device)
    first, second = base[:8], torch.ones(8, device=device)
    optimizer = stepped(stepped(kind([first, second])))
    second.data = base[offset : offset + 8]
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="shares memory"):
        optimizer.step()
    assert snapshot(optimizer) == before
