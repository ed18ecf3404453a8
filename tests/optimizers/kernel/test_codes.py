"""8-bit moments and 24-bit master weights."""

import pytest
import torch

import fusedopt
from fusedopt._base.state.formats import codes
from reference import assert_within_a_code
from runs import SHAPES, clones, give_grads, make_params, snapshot

RECIPES = [
    (torch.float32, {}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"stochastic_rounding": True}),
    (torch.bfloat16, {"master_weights": True}),
    (torch.bfloat16, {"master_weights": True, "master_bits": 24}),
    (torch.bfloat16, {"master_weights": True, "master_bits": 24, "stochastic_rounding": True}),
    (torch.float16, {}),
    (torch.float16, {"master_weights": True}),
]
CODED = [fusedopt.Adam, fusedopt.AdamW, fusedopt.LAMB]


@pytest.mark.parametrize("optimizer", CODED)
@pytest.mark.parametrize(("dtype", "options"), RECIPES, ids=str)
@pytest.mark.parametrize("layout", ["dense", "unaligned", "transposed", "gaps"])
def test_a_step_is_that_of_float32_moments_from_the_same_values(
    device, optimizer, dtype, options, layout
):
    def laid_out(p):
        views = {
            "dense": p,
            "unaligned": p.new_empty(p.numel() + 1)[1:].view(p.shape),
            "transposed": p.t().contiguous().t(),
            "gaps": p.new_empty((*p.shape, 2))[..., 0],
        }
        return views[layout].copy_(p)

    start = [p.detach() for p in make_params([*SHAPES, 0, 127, 129, 1025], device, dtype)]
    ours, twins = [laid_out(p.clone()) for p in start], [laid_out(p.clone()) for p in start]
    options = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 50.0, **options}
    coded = optimizer(ours, state_dtype="int8", **options)
    floats = optimizer(twins, state_dtype="float32", **options)
    for _ in range(3):
        give_grads(ours, twins)
        coded.step()
        floats.step()
        # The two divide differently, which can tip a weight's rounding.
        weights = torch.float32 if options.get("master_weights") else dtype
        unit = 2**-15 if "master_bits" in options else torch.finfo(weights).eps
        torch.testing.assert_close(
            coded.master_params(), floats.master_params(), rtol=2 * unit, atol=1e-6
        )
        for p, twin in zip(ours, twins):
            entry = floats.state[twin]
            assert_within_a_code(coded.state[p], entry["exp_avg"], entry["exp_avg_sq"])
            entry["exp_avg"], entry["exp_avg_sq"] = codes.floats_of(coded.state[p]).values()
            entry.update(
                {key: coded.state[p][key].clone() for key in entry.keys() & coded.state[p]}
            )
            twin.copy_(p)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stochastic_rounding": True}, 6.0625),
        ({"master_weights": True, "master_bits": 24}, 7.0625),
        ({"master_weights": True}, 8.0625),
    ],
)
def test_bytes_a_parameter(device, options, expected):
    (p,) = make_params([1 << 14], device, torch.bfloat16)
    optimizer = fusedopt.AdamW([p], state_dtype=torch.int8, **options)
    give_grads([p])
    optimizer.step()
    arrays = [
        t for t in (p, p.grad, *optimizer.state[p].values()) if torch.is_tensor(t) and t.dim()
    ]
    assert sum(t.numel() * t.element_size() for t in arrays) == expected * p.numel()


def spread(like, decades):
    return 10 ** (-decades * torch.arange(like.numel(), device=like.device).mul(0.618034).frac())


def sometimes(like, chance):
    return torch.rand_like(like) < chance


STREAMS = {
    "zeros": lambda g, t: g * (t % 50 == 49),
    "spikes": lambda g, t: g * torch.where(sometimes(g, 1e-3), 1e6, 1.0),
    "denormal squares": lambda g, t: g * 1e-20,
    "denormals": lambda g, t: g * 1e-40,
    "huge": lambda g, t: g * 1e19,
    "overflowing squares": lambda g, t: g * torch.where(sometimes(g, 1e-2), 1e30, 1.0),
    "spread": lambda g, t: g * spread(g, 12),
    "constant": lambda g, t: spread(g, 4.5),
    "nearly constant": lambda g, t: (1 + 0.3 * g) * spread(g, 4.5),
    "alternating": lambda g, t: (-1) ** t * spread(g, 4.5),
    "collapsing": lambda g, t: g * (1.0 if t < 100 else 1e-6) * spread(g, 4),
    "growing": lambda g, t: 1.02**t * spread(g, 4),
}


@pytest.mark.parametrize("stream", STREAMS)
def test_no_update_of_any_stream_blows_up(device, stream):
    params = [torch.zeros(4096, device=device) for _ in range(2)]
    groups = [{"params": [p], "state_dtype": d} for p, d in zip(params, ("int8", None))]
    optimizer = fusedopt.Adam(groups, lr=1.0, eps=1e-30)
    largest = torch.zeros(2, device=device)
    for t in range(800):
        params[0].grad = params[1].grad = STREAMS[stream](torch.randn_like(params[0]), t)
        optimizer.step()
        largest = largest.maximum(torch.stack(params).abs().amax(1))
        torch._foreach_zero_(params)
    assert largest[0] <= 1.5 * largest[1] < torch.inf


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, 1e30])
def test_a_non_finite_element_does_not_touch_its_neighbours(device, bad):
    spoilt, clean = (torch.ones(300, device=device) for _ in range(2))
    optimizers = [fusedopt.Adam([p], state_dtype="int8") for p in (spoilt, clean)]
    for step in range(5):
        give_grads([spoilt], [clean])
        clean.grad[7] = 0
        spoilt.grad[7] = bad if step == 1 else 0
        for optimizer in optimizers:
            optimizer.step()
    others = torch.arange(300) != 7
    assert torch.equal(spoilt[others], clean[others])
    assert spoilt[7] == 1 if bad == 1e30 else spoilt[7].isnan()


@pytest.mark.parametrize("beta1", [0.9, 0.99])
def test_a_weight_whose_gradient_stops_comes_to_rest_beside_busy_ones(device, beta1):
    p = torch.zeros(256, device=device)
    optimizer = fusedopt.Adam([p], betas=(beta1, 0.999), state_dtype="int8")
    for step in range(1500):
        p.grad = 1 + 0.3 * torch.randn_like(p)
        p.grad[::2] *= step < 100
        if step == 1200:
            before = p.clone()
        optimizer.step()
    assert (p - before)[::2].abs().max() < 1e-4


def test_the_second_moment_decays_as_in_float32(device):
    p = torch.zeros(4096, device=device)
    optimizer = fusedopt.Adam([p], state_dtype="int8")
    p.grad = spread(p, 4)
    optimizer.step()
    before = codes.floats_of(optimizer.state[p])["exp_avg_sq"]
    p.grad.zero_()
    for _ in range(500):
        optimizer.step()
    decay = codes.floats_of(optimizer.state[p])["exp_avg_sq"] / before / 0.999**500
    assert decay.mean().item() == pytest.approx(1, abs=0.05)
    assert 0.7 < decay.min() < decay.max() < 1.4


@pytest.mark.parametrize("optimizer", CODED)
def test_runs_repeat_whatever_torchs_seed_and_threads(device, optimizer):
    params = make_params([300_001, 5], device, torch.bfloat16)
    give_grads(params, twins := clones(params))
    usual, runs = torch.get_num_threads(), []
    for threads, each in ((1, params), (3, twins)):
        torch.manual_seed(threads)
        torch.set_num_threads(threads)
        stepper = optimizer(each, state_dtype="int8", stochastic_rounding=True)
        for _ in range(3):
            stepper.step()
        runs.append(snapshot(stepper))
    torch.set_num_threads(usual)
    assert runs[0] == runs[1]


@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.Lion, fusedopt.Adagrad])
def test_24_bit_weights_are_float32s_rounded_to_16_significant_bits(device, optimizer):
    narrow = make_params(SHAPES, device, torch.bfloat16)
    wide = clones(narrow, torch.float32)
    options = {"master_weights": True, "master_bits": 24, "stochastic_rounding": False}
    pair = optimizer(narrow, 1e-3, **options), optimizer(wide, 1e-3)
    for _ in range(4):
        give_grads(narrow, wide)
        for each in pair:
            each.step()
        for p in wide:
            p.data.view(torch.int32).add_(0x80).bitwise_and_(~0xFF)
        assert all(map(torch.equal, pair[0].master_params(), wide))


def test_stochastic_rounding_keeps_what_24_bits_would_lose(device):
    def moved(**options):
        p = torch.full((20_000,), 1.5, device=device, dtype=torch.bfloat16)
        p.grad = torch.ones_like(p)
        optimizer = fusedopt.Adam([p], 5e-6, master_weights=True, master_bits=24, **options)
        for _ in range(20):
            optimizer.step()
        return (1.5 - optimizer.master_params()[0].double()).mean().item() / 1e-4

    assert moved(stochastic_rounding=False) == 0
    assert moved() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "options", "message"),
    [
        (fusedopt.Adam, torch.float32, {"amsgrad": True}, "amsgrad has no 8-bit moments"),
        (fusedopt.Adam, torch.float64, {}, "parameter of torch.float64"),
        (fusedopt.Adam, torch.complex64, {}, "parameter of torch.complex64"),
        (fusedopt.Adam, torch.bfloat16, {"master_bits": 24}, "set master_weights=True"),
        (fusedopt.Adam, torch.bfloat16, {"master_bits": 16}, "must be 24 or 32"),
    ],
)
def test_what_is_not_served_is_refused_at_construction(optimizer, dtype, options, message):
    with pytest.raises(ValueError, match=message):
        optimizer(make_params([3], "cpu", dtype), state_dtype="int8", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB])
def test_even_the_first_step_allocates_only_the_state(optimizer):
    (p,) = make_params([1 << 25], "cuda", torch.bfloat16)
    give_grads([p])
    optimizer = optimizer([p], state_dtype="int8", master_weights=True, master_bits=24)
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1 << 20
