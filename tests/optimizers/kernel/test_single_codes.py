"""8-bit state for the rules that have one moment."""

from pathlib import Path

import pytest
import torch

import fusedopt
from fusedopt._base.state.formats import codes
from optimizers.kernel.test_codes import RECIPES, STREAMS, spread
from reference import RULES, MomentumSGD
from runs import (
    SHAPES,
    clones,
    give_grads,
    make_params,
    params_of,
    pushed,
    snapshot,
    step_together,
    through_a_file,
)

KINDS = [fusedopt.Lion, MomentumSGD, fusedopt.Adagrad]
each_kind = pytest.mark.parametrize("kind", KINDS)


def moment_of(optimizer, p):
    (moment,) = codes.floats_of(optimizer.state[p]).values()
    return moment


def assert_within_a_code(kind, coded, exact):
    of_itself, of_largest = {
        fusedopt.Lion: (1 / 7, 1 / 400),
        MomentumSGD: (0, 1 / 126),
        fusedopt.Adagrad: (1 / 7, 2**-30),
    }[kind]
    if exact.numel():
        limit = of_itself * exact.abs() + of_largest * exact.abs().max()
        assert ((coded - exact).abs() <= limit).all()


@each_kind
@pytest.mark.parametrize(("dtype", "options"), RECIPES, ids=str)
@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_step_is_that_of_a_float32_moment_from_the_same_values(
    device, kind, dtype, options, has_gaps
):
    start = [p.detach() for p in make_params([*SHAPES, 0, 127, 129, 200_000], device, dtype)]
    ours, twins = (
        [torch.stack([p, p], -1)[..., 0] if has_gaps else p.clone() for p in start]
        for _ in range(2)
    )
    options = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 50.0, **options}
    coded = kind(ours, state_dtype="int8", **options)
    floats = kind(twins, state_dtype="float32", **options)
    (key,) = RULES[kind][1]
    weights = torch.float32 if options.get("master_weights") else dtype
    unit = 2**-15 if "master_bits" in options else torch.finfo(weights).eps
    for _ in range(3):
        give_grads(ours, twins)
        coded.step()
        floats.step()
        for p, twin, *masters in zip(ours, twins, coded.master_params(), floats.master_params()):
            differs = ~torch.isclose(*masters, rtol=2 * unit, atol=1e-6)
            assert differs.sum() <= 2 * (kind is fusedopt.Lion)  # A sign may hang on the last bit.
            entry = floats.state[twin]
            assert_within_a_code(kind, moment_of(coded, p), entry[key])
            entry[key] = moment_of(coded, p)
            entry.update({k: coded.state[p][k].clone() for k in entry.keys() & coded.state[p]})
            twin.copy_(p)


@each_kind
def test_it_takes_a_byte_for_each_weight(device, kind):
    (p,) = make_params([1 << 14], device)
    entry = pushed(kind([p], state_dtype="int8")).state[p]
    assert sum(t.numel() * t.element_size() for t in entry.values() if t.dim()) == 1.0625 * (
        1 << 14
    )


@each_kind
@pytest.mark.parametrize("stream", STREAMS)
def test_no_update_of_any_stream_blows_up(device, kind, stream):
    params = [torch.zeros(1024, device=device) for _ in range(2)]
    groups = [{"params": [p], "state_dtype": d} for p, d in zip(params, ("int8", None))]
    optimizer, largest = kind(groups, lr=1.0), torch.zeros(2, device=device)
    for t in range(200):
        params[0].grad = params[1].grad = STREAMS[stream](torch.randn_like(params[0]), t)
        optimizer.step()
        largest = largest.maximum(torch.stack(params).abs().amax(1))
        torch._foreach_zero_(params)
    assert largest[0] <= 1.5 * largest[1] < torch.inf


@each_kind
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -3e38])
@pytest.mark.parametrize("length", [300, 4096])
def test_a_non_finite_element_does_not_touch_its_neighbours(device, kind, bad, length):
    spoilt, clean = (torch.ones(length, device=device) for _ in range(2))
    optimizers = [kind([p], state_dtype="int8") for p in (spoilt, clean)]
    for step in range(5):
        give_grads([spoilt], [clean])
        clean.grad[7] = 0
        spoilt.grad[7] = bad if step == 1 else 0
        for optimizer in optimizers:
            optimizer.step()
    others = torch.arange(length) != 7
    assert torch.equal(spoilt[others], clean[others])


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_momentum_whose_gradient_stops_decays_beside_busy_ones(device, kind):
    optimizer = kind([p := torch.zeros(256, device=device)], state_dtype="int8")
    for step in range(1200):
        p.grad = 1 + 0.3 * torch.randn_like(p)
        p.grad[::2] *= step < 100
        optimizer.step()
    assert moment_of(optimizer, p)[::2].abs().max() < 1e-4


def test_lion_follows_the_sign_of_small_gradients_beside_large_ones(device):
    params = [torch.zeros(1024, device=device) for _ in range(2)]
    groups = [{"params": [p], "state_dtype": d} for p, d in zip(params, ("int8", None))]
    optimizer = fusedopt.Lion(groups)
    for _ in range(300):
        params[0].grad = params[1].grad = torch.randn_like(params[0]) * spread(params[0], 4)
        optimizer.step()
    assert (params[0] - params[1]).norm() < 0.25 * params[1].norm()


@pytest.mark.parametrize("decades", [0, 3])
def test_adagrads_sum_goes_on_growing_after_100_000_steps(device, decades):
    optimizer = fusedopt.Adagrad([p := torch.zeros(1024, device=device)], state_dtype="int8")
    p.grad = spread(p, decades)
    optimizer.state[p] = {"sum": 1e5 * p.grad**2, "step": 100_000}
    optimizer.step()
    before = moment_of(optimizer, p)
    for _ in range(20_000):
        optimizer.step()
    growth = (moment_of(optimizer, p) - before) / (20_000 * p.grad**2)
    assert growth.mean().item() == pytest.approx(1, abs=0.1)
    assert growth.min() > 0


def test_adagrad_starts_from_its_initial_value(device):
    (p,) = make_params([300], device)
    optimizer = fusedopt.Adagrad([p], initial_accumulator_value=0.1, state_dtype="int8")
    torch.testing.assert_close(moment_of(optimizer, p), torch.full_like(p, 0.1), rtol=4e-3, atol=0)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_sparse_gradient_acts_as_the_dense_one(device, kind):
    pair = [kind([torch.ones(100, 6, device=device)], state_dtype="int8") for _ in range(2)]
    for _ in range(3):
        grad = torch.randn(100, 6, device=device) * (torch.rand(100, 1, device=device) < 0.2)
        for optimizer, each in zip(pair, (grad, grad.to_sparse(1))):
            params_of(optimizer)[0].grad = each
            optimizer.step()
    assert snapshot(pair[0]) == snapshot(pair[1])


@each_kind
def test_a_checkpoint_is_narrowed_resumed_and_widened(device, kind):
    step_together(source := kind(make_params([*SHAPES, 0], device)))
    (key,) = RULES[kind][1]

    def loaded(saver, **options):
        loader = kind(clones(params_of(saver)), **options)
        loader.load_state_dict(through_a_file(saver.state_dict()))
        return loader

    narrow = loaded(source, state_dtype="int8")
    assert narrow.state_dict()["param_groups"][0]["fusedopt_format"] == 3
    resumed, wide = loaded(narrow), loaded(narrow, state_dtype="float32")
    for p, original, widened in zip(params_of(narrow), source.state.values(), wide.state.values()):
        assert_within_a_code(kind, moment_of(narrow, p), original[key])
        assert torch.equal(moment_of(narrow, p), widened[key])
    step_together(narrow, resumed)
    assert snapshot(narrow) == snapshot(resumed)


@pytest.mark.parametrize("saver", [fusedopt.AdamW, *KINDS])
@pytest.mark.parametrize("loader", [fusedopt.AdamW, *KINDS])
def test_codes_load_only_into_their_own_rule(saver, loader):
    source, target = (
        pushed(k(make_params([9], "cpu"), state_dtype="int8")) for k in (saver, loader)
    )
    if saver is loader:
        target.load_state_dict(source.state_dict())
    else:
        with pytest.raises(ValueError, match="its state has"):
            target.load_state_dict(source.state_dict())


@each_kind
def test_bitsandbytes_checkpoint_goes_on_as_it_did_there(device, kind):
    """The file was recorded from its 8-bit classes, each with the step that it took next."""
    path = Path(__file__).parents[2] / "data" / "bitsandbytes-one-moment.pt"
    recorded = torch.load(path, weights_only=False)[kind._rule.name]
    p = recorded["param"].to(device, copy=True)
    optimizer = kind([p], state_dtype="int8")
    optimizer.load_state_dict(recorded["checkpoint"])
    p.grad = recorded["next_grad"].to(device)
    optimizer.step()
    theirs = recorded["next_param"] - recorded["param"]
    assert (p.cpu() - recorded["next_param"]).norm() < 0.1 * theirs.norm()
