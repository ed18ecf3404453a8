import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedopt
from reference import OPTIMIZERS, checked_step, run_checked
from runs import clones, give_grads, make_params

# Around the vector widths, the GPU's blocks and tiles, and the CPU's tiles.
LENGTHS = [*range(35), *(n + d for n in (1024, 2048, 4096, 8192, 16384) for d in (-1, 0, 1, 7))]


@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB])
@pytest.mark.parametrize("offset", [0, 1, 4])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.float16, {"master_weights": True}),
        (torch.float64, {}),
    ],
)
def test_views_of_every_length_leave_their_neighbours_alone(
    device, optimizer, offset, dtype, options
):
    def views(flat):
        start = offset
        for length in LENGTHS:
            yield flat[start : start + length]
            start += length // 16 * 16 + 32

    size = sum(LENGTHS) + 33 * len(LENGTHS)
    flat, flat_grad = (torch.randn(size, device=device).to(dtype) for _ in range(2))
    flat_moments = torch.full(
        (2, size), 0.5, device=device, dtype=torch.float32 if options else dtype
    )
    outside = torch.ones(size, dtype=torch.bool, device=device)
    for view in views(outside):
        view.zero_()
    before = flat[outside]

    params = [view.requires_grad_() for view in views(flat)]
    optimizer = optimizer(params, lr=0.1, max_grad_norm=1.0, **options)
    for p, grad, m, v in zip(params, *map(views, (flat_grad, *flat_moments))):
        p.grad = grad
        optimizer.state[p] = {"step": 3, "exp_avg": m, "exp_avg_sq": v}
    checked_step(optimizer)
    assert torch.equal(flat[outside], before)
    assert (flat_moments[:, outside] == 0.5).all()
    assert (flat_moments[0, ~outside] != 0.5).all()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_empty_tensors_anywhere_among_thousands(device, optimizer):
    shapes = [0 if i % 7 < 2 else i % 13 + 1 for i in range(1100)] + [5000, (3, 0), 0]
    run_checked(optimizer(make_params(shapes, device), lr=0.1, max_grad_norm=1.0), steps=1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_only_empty_tensors(device, optimizer):
    run_checked(optimizer(make_params([0, (2, 0)], device), max_grad_norm=1.0))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_parameter_that_changes_its_layout_between_steps(device, optimizer):
    (p,) = make_params([(8, 6, 11, 9)], device)
    optimizer = optimizer([p], lr=0.1)
    run_checked(optimizer, steps=1)
    p.data = p.data.contiguous(memory_format=torch.channels_last)
    p.grad = torch.randn(p.shape, device=device)
    checked_step(optimizer)
    assert {t.stride() for t in optimizer.state[p].values()} == {p.stride(), ()}
    run_checked(optimizer, steps=1)


def test_expanded_and_conjugated_gradients(device):
    real, complex_ = make_params([(5, 7)], device) + make_params([9], device, torch.complex64)
    real.grad = torch.randn(7, device=device).expand(5, 7)
    complex_.grad = torch.randn_like(complex_).conj()
    checked_step(fusedopt.AdamW([real, complex_], lr=0.1))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_alignment_changes_no_bit(device, optimizer):
    aligned = make_params([50000], device)
    shifted = [torch.empty(50001, device=device)[1:].copy_(aligned[0].data).requires_grad_()]
    give_grads(aligned)
    shifted[0].grad = torch.empty(50003, device=device)[3:].copy_(aligned[0].grad)
    for params in (aligned, shifted):
        optimizer(params, lr=0.1, max_grad_norm=1.0).step()
    assert torch.equal(aligned[0], shifted[0])


def test_groups_swapped_and_data_rebound_between_steps(device):
    first, second = make_params([100, 200], device)
    optimizer = fusedopt.AdamW([{"params": [first]}, {"params": [second]}], lr=0.1)
    groups = optimizer.param_groups
    for group in (groups[1], groups[0], groups[1]):
        optimizer.param_groups = [group]
        group["params"][0].data = clones(group["params"])[0].data
        run_checked(optimizer, steps=1)


@st.composite
def layouts(draw, dims):
    """An order for the axes in memory, a step along each, and an offset."""
    steps = draw(st.lists(st.sampled_from([1, 1, 1, 2, 3]), min_size=dims, max_size=dims))
    return draw(st.permutations(range(dims))), steps, draw(st.integers(0, 9))


def strided(shape, layout, dtype, device):
    order, steps, offset = layout
    strides, size = [0] * len(shape), 1
    for axis in order:
        strides[axis] = size * steps[axis]
        size = strides[axis] * max(shape[axis], 1)
    # Of one sign, since no tolerance holds for a lone element whose terms cancel.
    buffer = torch.rand(size + offset, device=device, dtype=dtype) + 1
    return buffer, buffer.as_strided(shape, strides, offset)


@st.composite
def cases(draw):
    sizes = st.sampled_from([0, 1, 1, 2, 3, 5, 8, 17, 33])
    shapes = draw(st.lists(st.lists(sizes, max_size=3), min_size=1, max_size=3))
    dtype = draw(st.sampled_from(["float32", "bfloat16", "float16", "float64", "complex64"]))
    optimizer = draw(st.sampled_from(OPTIMIZERS))
    options = {
        "lr": draw(st.sampled_from([0.0, 1e-3, 0.05])),
        "weight_decay": draw(st.sampled_from([0, 0.1])),
        "maximize": draw(st.booleans()),
        "max_grad_norm": draw(st.sampled_from([None, 0.3, 1e6])),
    }
    own = {
        "betas": st.sampled_from([(0.9, 0.999), (0.3, 0.6)]),
        "always_adapt": st.booleans(),
        "amsgrad": st.booleans(),
        "lr_decay": st.sampled_from([0, 0.2]),
    }
    options.update(
        {key: draw(own[key]) for key in inspect.signature(optimizer).parameters if key in own}
    )
    if dtype in ("bfloat16", "float16"):
        options["master_weights"] = draw(st.booleans())
        options["state_dtype"] = draw(st.sampled_from([None, torch.float32, torch.float64]))
        if dtype == "bfloat16" and not options["master_weights"]:
            options["stochastic_rounding"] = draw(st.booleans())
    pairs = [(shape, draw(layouts(len(shape))), draw(layouts(len(shape)))) for shape in shapes]
    return optimizer, options, getattr(torch, dtype), pairs


@settings(max_examples=150)
@given(case=cases())
def test_any_shape_stride_offset_and_option(device, case):
    optimizer, options, dtype, pairs = case
    torch.manual_seed(0)
    buffers, params = zip(*(strided(s, layout, dtype, device) for s, layout, _ in pairs))
    originals = [buffer.clone() for buffer in buffers]
    optimizer = optimizer([p.requires_grad_() for p in params], **options)
    for _ in range(2):
        for p, (shape, _, layout) in zip(params, pairs):
            p.grad = strided(shape, layout, dtype, device)[1].mul_(-1 if options["maximize"] else 1)
        checked_step(optimizer)
    for buffer, original, p in zip(buffers, originals, params):
        original.as_strided(p.shape, p.stride(), p.storage_offset()).copy_(p.data)
        assert torch.equal(buffer, original), "a gap between the elements was written"


def test_a_gradient_that_autograd_left_without_memory(device):
    (p,) = make_params([5], device)
    before = p.clone()
    p.sgn().sum().backward()
    fusedopt.AdamW([p], lr=1.0, weight_decay=0.5).step()
    assert torch.equal(p, before / 2)
