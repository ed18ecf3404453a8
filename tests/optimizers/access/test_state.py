"""get_state and set_state, for a parameter that keeps its shape."""

import pytest
import torch

import fusedopt
from fusedopt.apex import FusedAdam
from optimizers.access.recipes import (
    captured,
    dtype_of,
    each_recipe,
    is_coded,
    optimizer_for,
    refused,
    weight_error,
)
from runs import (
    clones,
    give_grads,
    make_params,
    params_of,
    snapshot,
    step_together,
    stepped,
    warnings_about,
)

SHAPES = [(), (0, 3), (7,), (33, 65)]


def pair(recipe, device, **more):
    params = make_params(SHAPES, device, dtype_of(recipe))
    return optimizer_for(recipe, params, **more), optimizer_for(recipe, clones(params), **more)


def assert_near(ours, theirs, share):
    assert (ours - theirs).norm() <= share * theirs.norm()


def whereabouts(optimizer):
    return [
        {key: (t.data_ptr(), t.dtype, t.device) for key, t in entry.items() if t.dim()}
        for entry in optimizer.state.values()
    ]


@each_recipe
def test_it_reads_what_a_float32_run_keeps(recipe, device):
    params = make_params(SHAPES, device, dtype_of(recipe))
    ours, wide = optimizer_for(recipe, params), optimizer_for(recipe, clones(params, torch.float32))
    if is_coded(recipe):
        wide.param_groups[0]["state_dtype"] = None
    step_together(ours, wide)
    before = snapshot(ours)
    states, expected = list(map(ours.get_state, params)), list(wide.state.values())
    assert [state.keys() for state in states] == [entry.keys() for entry in expected]
    assert all(state.pop("step", 3) == 3 for state in states)
    for key in states[0]:
        read, kept = (torch.cat([e[key].flatten() for e in each]) for each in (states, expected))
        assert (read.dtype, read.device) == (torch.float32, params[0].device)
        assert_near(read, kept.to(device), 0.05)
        states[-1][key].fill_(7)
    assert snapshot(ours) == before


@each_recipe
def test_before_the_first_step_it_gives_what_that_would_start_from(recipe, device):
    ours, control = pair(recipe, device)
    for param in params_of(ours):
        state = ours.get_state(param)
        assert snapshot(ours)[-1] == snapshot(control)[-1]
        ours.set_state(param, **state)
    step_together(ours, control)
    assert snapshot(ours) == snapshot(control)


@each_recipe
def test_a_run_goes_on_from_what_another_gives(recipe, device):
    source, target = pair(recipe, device)
    step_together(source)
    for theirs, master, ours in zip(params_of(source), source.master_params(), params_of(target)):
        target.set_state(ours, **source.get_state(theirs), master=master)
    if recipe.startswith("apex"):
        target.param_groups[0]["step"] = source.param_groups[0]["step"]
    step_together(source, target)
    if is_coded(recipe):
        torch.testing.assert_close(
            target.master_params(), source.master_params(), rtol=0, atol=1e-3
        )
    else:
        assert snapshot(target) == snapshot(source)


@each_recipe
def test_one_value_is_written_in_place_and_the_others_stay(recipe, device):
    optimizer = stepped(pair(recipe, device)[0])
    param, places = params_of(optimizer)[-1], whereabouts(optimizer)
    before, masters = optimizer.get_state(param), optimizer.master_params()
    for key in sorted(before.keys() - {"step"})[:1]:
        before[key] = before[key] * 0.5
        optimizer.set_state(param, **{key: before[key].double().cpu()})
    for key, value in optimizer.get_state(param).items():
        assert_near(value, before[key], 0.02 * is_coded(recipe))
    assert all(map(torch.equal, optimizer.master_params(), masters))
    assert whereabouts(optimizer) == places


@each_recipe
@pytest.mark.parametrize("has_stepped", [False, True])
def test_master_sets_the_parameter_and_its_low_bits(recipe, device, has_stepped):
    optimizer = pair(recipe, device)[0]
    step_together(optimizer, steps=has_stepped)
    param = params_of(optimizer)[-1]
    loss, exact = (param * param).sum(), torch.randn(param.shape, device=device)
    optimizer.set_state(param, master=exact)
    torch.testing.assert_close(param.detach().float(), exact, rtol=2**-7, atol=1e-7)
    error = weight_error(recipe)
    torch.testing.assert_close(optimizer.master_params()[-1], exact, rtol=error, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_recipe
def test_a_relora_reset_equals_a_new_optimizer(recipe, device):
    """The adapters are drawn again, and start with no history."""
    ours, new = pair(recipe, device)
    step_together(ours)
    for param, twin in zip(params_of(ours), params_of(new)):
        ours.set_state(param, **new.get_state(twin), master=twin)
    if recipe.startswith("apex"):
        ours.param_groups[0]["step"] = 0
    step_together(ours, new)
    assert snapshot(ours) == snapshot(new)


@pytest.mark.parametrize("recipe", ["float32", "bf16", "lean", "lean-on-host"])
def test_relora_keeps_the_largest_moments(recipe, device):
    optimizer = stepped(pair(recipe, device)[0])
    param = params_of(optimizer)[-1]
    state = optimizer.get_state(param)
    keep = state["exp_avg_sq"] > state["exp_avg_sq"].quantile(0.9)
    optimizer.set_state(param, **{key: state[key] * keep for key in ("exp_avg", "exp_avg_sq")})
    after = optimizer.get_state(param)
    assert after.pop("step") == 1
    for key, value in after.items():
        assert not value[~keep].any()
        assert_near(value[keep], state[key][keep], 0.02)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_nothing_is_narrowed(dtype, device):
    param = torch.randn(5, dtype=dtype, device=device, requires_grad=True)
    optimizer = stepped(fusedopt.AdamW([param]))
    before = snapshot(optimizer)
    optimizer.set_state(param, **optimizer.get_state(param), master=param)
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("recipe", ["bf16-masters", "lean"])
def test_values_may_be_laid_out_unlike_the_parameter(recipe, device):
    param = torch.randn(65, 33, device=device).bfloat16().t().requires_grad_()
    optimizer = stepped(optimizer_for(recipe, [param]))
    grad = torch.rand(33, 65, device=device) + 1
    optimizer.set_state(param, exp_avg=-grad, exp_avg_sq=grad.square(), master=grad)
    assert_near(optimizer.get_state(param)["exp_avg"], -grad, 0.02)
    assert_near(optimizer.get_state(param)["exp_avg_sq"], grad.square(), 0.02)
    assert_near(optimizer.master_params()[0], grad, 2**-16)


def test_values_may_be_views_of_the_state(device):
    (param,) = make_params([(4, 4)], device)
    optimizer = stepped(fusedopt.AdamW([param]))
    entry, before = optimizer.state[param], optimizer.get_state(param)
    optimizer.set_state(param, exp_avg=entry["exp_avg"].t(), master=entry["exp_avg"])
    assert torch.equal(entry["exp_avg"], before["exp_avg"].t())
    assert torch.equal(param, before["exp_avg"])


@pytest.mark.parametrize("count", [0, 5, torch.tensor(5.0), 2**24 + 1])
def test_the_count_goes_on_from_the_one_that_is_given(count, device):
    (param,) = make_params([3], device)
    optimizer = stepped(fusedopt.AdamW([param]))
    optimizer.set_state(param, step=count)
    assert int(stepped(optimizer).get_state(param)["step"]) == count + 1


def test_a_buffer_that_is_given_to_sgd_is_dampened_as_in_torch(device):
    params = make_params([5], device)
    options = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
    ours, theirs = fusedopt.SGD(params, **options), torch.optim.SGD(clones(params), **options)
    ours.set_state(params[0], momentum_buffer=torch.ones(5))
    theirs.state[params_of(theirs)[0]]["momentum_buffer"] = torch.ones(5, device=device)
    step_together(ours, theirs)
    torch.testing.assert_close(params, params_of(theirs))


def test_state_that_is_made_in_inference_mode_can_be_set_again(device):
    (param,) = make_params([3], device)
    optimizer = fusedopt.Lion([param])
    with torch.inference_mode():
        optimizer.set_state(param, exp_avg=torch.ones(3))
    optimizer.set_state(param, exp_avg=torch.full((3,), 2.0))
    assert optimizer.state[param]["exp_avg"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("recipe", ["float32", "lean", "lean-on-host"])
@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"exp_avgsq": torch.ones(7)}, "no exp_avgsq; the keys are exp_avg, exp_avg_sq, step, mas"),
        ({"max_exp_avg_sq": torch.ones(7)}, "has no max_exp_avg_sq"),
        ({"remainder8": torch.ones(7)}, "has no remainder8"),
        ({"exp_avg_sq": torch.ones(1)}, r"exp_avg_sq has the shape \(1,\)"),
        ({"exp_avg_sq": 0.0}, "is a float, not a tensor"),
        ({"exp_avg_sq": -torch.ones(7)}, "below zero"),
        ({"exp_avg_sq": torch.ones(7, dtype=torch.uint8)}, "is torch.uint8"),
        ({"exp_avg_sq": torch.ones(7, device="meta")}, "sparse or meta"),
        ({"master": torch.ones(7, 1)}, r"master has the shape \(7, 1\)"),
        ({"master": torch.ones(7, dtype=torch.complex64)}, "is torch.complex64"),
        ({"step": -1}, "not a count"),
    ],
)
def test_a_bad_value_is_refused_and_the_good_ones_are_not_written(
    recipe, device, has_stepped, bad, cause
):
    optimizer = pair(recipe, device)[0]
    step_together(optimizer, steps=has_stepped)
    good = {"exp_avg": torch.ones(7), "master": torch.ones(7), "step": 9}
    with refused(optimizer, f"parameter 2 of group 0.*{cause}.*Nothing was changed"):
        optimizer.set_state(params_of(optimizer)[2], **{**good, **bad})


def test_a_parameter_of_no_group_is_refused():
    optimizer = fusedopt.AdamW(params := make_params([3], "cpu"))
    for method in optimizer.get_state, optimizer.set_state:
        with refused(optimizer, "in none of the optimizer's groups"):
            method(params[0].detach())
    assert not optimizer.state


def test_apex_has_no_count_for_a_parameter():
    optimizer = stepped(FusedAdam(params := make_params([3], "cpu")))
    with refused(optimizer, r'group\["step"\]'):
        optimizer.set_state(params[0], step=0)


@pytest.mark.parametrize("recipe", ["float32", "bf16-masters", "lean"])
def test_a_captured_graph_goes_on_from_what_is_set(recipe, device, monkeypatch):
    graphed, eager = pair(recipe, device, capturable=True)
    give_grads(params_of(graphed), params_of(eager))
    replay = captured(graphed, device, monkeypatch)
    eager.step()
    eager.step()
    value = torch.rand(SHAPES[-1], device=device)
    with warnings_about("capture it again") as seen:
        for optimizer in graphed, eager:
            optimizer.set_state(params_of(optimizer)[-1], exp_avg=value, master=value, step=7)
        replay()
    eager.step()
    assert not seen
    assert snapshot(graphed) == snapshot(eager)
