"""Rows are pruned and added in the middle of a run, as in Gaussian splatting."""

import pytest
import torch

import fusedopt
from optimizers.access.recipes import (
    captured,
    dtype_of,
    each_recipe,
    optimizer_for,
    refused,
    weight_error,
)
from runs import clones, give_grads, make_params, params_of, step_together, stepped

ROWS, ADDED = 200, 31


def densified(tensor, fill):
    """Every third row is pruned, and new ones come at the end."""
    kept = tensor.detach()[torch.arange(ROWS, device=tensor.device) % 3 > 0]
    return torch.cat([kept, torch.full_like(kept[:ADDED], fill)])


def densified_state(state):
    return {key: densified(value, 0) if value.dim() else value for key, value in state.items()}


def rebind(optimizer, param):
    param.data, param.grad = densified(param, 1), None
    optimizer.set_state(param, **densified_state(optimizer.get_state(param)))


def replace(optimizer, old):
    state = optimizer.get_state(old)
    del optimizer.state[old]
    new = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(densified(old, 1))
    optimizer.set_state(new, **densified_state(state))


def replace_and_move_the_entry(optimizer, old):
    new = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(densified(old, 1))
    optimizer.state[new] = optimizer.state.pop(old)
    state = densified_state(optimizer.get_state(new))
    state.pop("step", None)
    optimizer.set_state(new, **state)


each_way = pytest.mark.parametrize("change", [rebind, replace, replace_and_move_the_entry])


@each_recipe
@each_way
def test_the_rows_that_stay_keep_their_state(recipe, change, device):
    optimizer = optimizer_for(recipe, make_params([(ROWS, 3), 5], device, dtype_of(recipe)))
    step_together(optimizer)
    old = params_of(optimizer)[0]
    expected = densified_state(optimizer.get_state(old))
    change(optimizer, old)
    new = params_of(optimizer)[0]
    for key, value in optimizer.get_state(new).items():
        assert (value - expected[key]).norm() <= 0.03 * expected[key].norm()
        assert not value.dim() or not value[-ADDED:].any()
    start = optimizer.master_params()[0]
    assert torch.equal(start, new.detach().float())
    moved = stepped(optimizer).master_params()[0] - start
    assert 0 < moved.abs().mean() < 0.05
    assert len(optimizer.state_dict()["state"]) == 2


@each_way
def test_the_run_equals_torchs_with_the_usual_surgery(change, device):
    params = make_params([(ROWS, 3)], device)
    ours, theirs = fusedopt.Adam(params), torch.optim.Adam(clones(params))
    step_together(ours, theirs)
    change(ours, params[0])
    (twin,) = params_of(theirs)
    twin.data, twin.grad = densified(twin, 1), None
    theirs.state[twin] = densified_state(theirs.state[twin])
    step_together(ours, theirs)
    torch.testing.assert_close(params_of(ours), [twin])


@each_recipe
def test_master_weights_can_be_carried_along(recipe, device):
    (param,) = make_params([(ROWS, 3)], device, dtype_of(recipe))
    optimizer = stepped(optimizer_for(recipe, [param]))
    state, master = optimizer.get_state(param), densified(optimizer.master_params()[0], 0.1)
    param.data, param.grad = master.to(param.dtype), None
    optimizer.set_state(param, **densified_state(state), master=master)
    error = weight_error(recipe)
    torch.testing.assert_close(optimizer.master_params()[0], master, rtol=error, atol=0)


@pytest.mark.parametrize("recipe", ["bf16-masters", "lean"])
def test_every_moment_is_wanted_in_the_new_shape(recipe, device):
    (param,) = make_params([(ROWS, 3)], device, dtype_of(recipe))
    optimizer = stepped(optimizer_for(recipe, [param]))
    entry, state = optimizer.state[param], optimizer.get_state(param)
    entry["note"] = "mine"
    param.data, param.grad = densified(param, 1), None
    with refused(optimizer, r"still has the shape \(200, 3\).*exp_avg_sq is missing"):
        optimizer.set_state(param, exp_avg=densified(state["exp_avg"], 0))
    with refused(optimizer, r"exp_avg has the shape \(200, 3\)"):
        optimizer.set_state(param, **state)
    with refused(optimizer, "change of shape.*set_state", RuntimeError):
        stepped(optimizer)
    optimizer.set_state(param, **densified_state(state))
    assert optimizer.state[param] is entry
    assert entry["note"] == "mine"


@pytest.mark.needs_torch(2, 1)
@each_way
def test_the_step_inside_backward_goes_on(change, device):
    params = make_params([(ROWS, 3)], device)
    runs = fusedopt.Adam(params, step_in_backward=True), fusedopt.Adam(clones(params))
    for optimizer in runs:
        for step in range(4):
            if step == 2:
                change(optimizer, params_of(optimizer)[0])
            optimizer.zero_grad()
            params_of(optimizer)[0].square().sum().backward()
            optimizer.step()
    assert params_of(runs[0])[0].grad is None
    assert torch.equal(*(params_of(optimizer)[0] for optimizer in runs))


def test_the_user_is_told_that_a_graph_has_the_old_state(device, monkeypatch):
    params = make_params([(ROWS, 3)], device)
    optimizer = fusedopt.AdamW(params, capturable=True)
    give_grads(params)
    replay = captured(optimizer, device, monkeypatch)
    with pytest.warns(UserWarning, match="capture it again"):
        rebind(optimizer, params[0])
    del replay  # The graph had to live until here.
