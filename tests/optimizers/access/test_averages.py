"""The ways to get at the moving average: ema_params, ema_weights, by name, and as state."""

import copy

import pytest
import torch
from torch import nn

import fusedopt
from fusedopt import float32_state_dict, load_float32_state_dict
from optimizers.access.recipes import (
    RECIPES,
    captured,
    model_and_optimizer,
    optimizer_for,
    refused,
    taking_at_most,
)
from runs import (
    assert_same_values,
    give_grads,
    make_params,
    params_of,
    snapshot,
    step_together,
    stepped,
)

each_recipe = pytest.mark.parametrize("recipe", [r for r in RECIPES if not r.startswith("apex")])


def averaged(recipe, device, **more):
    model, optimizer = model_and_optimizer(recipe, device, ema_decay=0.75, **more)
    step_together(optimizer)
    return model, optimizer


@each_recipe
def test_ema_params_are_the_averages_of_the_master_weights(recipe, device):
    _, optimizer = model_and_optimizer(recipe, device, ema_decay=0.75)
    assert_same_values(optimizer.ema_params(), params_of(optimizer))
    expected = optimizer.master_params()
    for _ in range(3):
        for average, master in zip(expected, stepped(optimizer).master_params()):
            average.lerp_(master, 0.25)
    torch.testing.assert_close(optimizer.ema_params(), expected, check_device=False)
    assert optimizer.ema_params()[0] is optimizer.state[params_of(optimizer)[0]]["ema"]


@each_recipe
def test_the_model_holds_the_averages_and_then_its_own_bits(recipe, device):
    _, optimizer = averaged(recipe, device)
    before, params = snapshot(optimizer), params_of(optimizer)
    rounded = [average.to(p.dtype, copy=True) for p, average in zip(params, optimizer.ema_params())]
    with optimizer.ema_weights():
        assert snapshot(optimizer) != before
        with optimizer.ema_weights():
            assert_same_values(params, rounded)
        assert_same_values(params, rounded)
    assert snapshot(optimizer) == before
    with pytest.raises(KeyboardInterrupt), optimizer.ema_weights():
        raise KeyboardInterrupt
    assert snapshot(optimizer) == before
    assert snapshot(stepped(optimizer)) != before


def test_a_failure_on_the_way_in_gives_the_weights_back(device, monkeypatch):
    _, optimizer = averaged("lean", device)

    def failing_at_the_last(param, average):
        if param is params_of(optimizer)[-1]:
            raise MemoryError("no room")
        return average

    monkeypatch.setattr("fusedopt._base.access.averages.shard_like", failing_at_the_last)
    with refused(optimizer, "no room", MemoryError), optimizer.ema_weights():
        pytest.fail("the block was entered")
    optimizer.step()


def test_too_little_host_memory_is_refused(monkeypatch):
    _, optimizer = averaged("lean", "cpu")
    monkeypatch.setattr("fusedopt._host.available_bytes", lambda: 100)
    with refused(optimizer, "own weights on the host", RuntimeError), optimizer.ema_weights():
        pytest.fail("the block was entered")


def test_parameters_without_an_average_stay_as_they_are(device):
    first, idle, plain = params = make_params([5, 5, 5], device)
    optimizer = fusedopt.AdamW([{"params": [first, idle], "ema_decay": 0.5}, {"params": [plain]}])
    give_grads([first, plain])
    optimizer.step()
    own = [param.detach().clone() for param in params]
    assert list(map(torch.equal, optimizer.ema_params(), own)) == [False, True, True]
    with optimizer.ema_weights():
        assert list(map(torch.equal, params, own)) == [False, True, True]


def test_an_optimizer_without_ema_decay_is_refused():
    model, optimizer = model_and_optimizer("lean", "cpu")
    calls = optimizer.ema_params, optimizer.ema_weights().__enter__
    for call in (*calls, lambda: float32_state_dict(model, optimizer, average=True)):
        with pytest.raises(ValueError, match="give it an ema_decay"):
            call()


def test_whatever_needs_the_models_own_weights_is_refused_inside(device):
    model, optimizer = averaged("lean", device)
    checkpoint, weights = optimizer.state_dict(), float32_state_dict(model, optimizer)
    calls = [
        optimizer.step,
        optimizer.state_dict,
        optimizer.master_params,
        lambda: optimizer.load_state_dict(checkpoint),
        lambda: optimizer.set_state(model.head.bias, step=0),
        lambda: copy.deepcopy(optimizer),
        lambda: float32_state_dict(model, optimizer),
        lambda: load_float32_state_dict(model, optimizer, weights),
    ]
    with optimizer.ema_weights():
        for call in calls:
            with refused(optimizer, r"is refused inside ema_weights\(\)", RuntimeError):
                call()


@pytest.mark.needs_torch(2, 1)
def test_the_step_inside_backward_is_refused_and_goes_on_afterwards(device):
    (param,) = make_params([5], device)
    optimizer = fusedopt.AdamW([param], step_in_backward=True, ema_decay=0.5)
    param.sum().backward()
    optimizer.step()
    with optimizer.ema_weights(), refused(optimizer, "inside ema_weights", RuntimeError):
        param.sum().backward()
    param.sum().backward()
    optimizer.step()
    assert optimizer.state[param]["step"] == 2


def test_autograd_and_autocast_see_the_change(device):
    layer, batch = nn.Linear(8, 8).to(device), torch.ones(8, 8, device=device)
    optimizer = stepped(fusedopt.Lion(layer.parameters(), lr=1.0, ema_decay=0.9))
    with torch.autocast(device):
        own = layer(batch)
        with optimizer.ema_weights():
            assert not torch.equal(layer(batch), own)
            loss = (layer.weight * layer.weight).sum()
        assert torch.equal(layer(batch), own)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_works_in_inference_mode(device):
    model, optimizer = averaged("float32", device)
    before = snapshot(optimizer)
    with torch.inference_mode(), optimizer.ema_weights():
        assert_same_values(params_of(optimizer), optimizer.ema_params())
    assert snapshot(optimizer) == before
    model(torch.arange(8, device=device)).backward()


@each_recipe
def test_the_averages_are_exported_by_name(recipe, device):
    model, optimizer = averaged(recipe, device)
    names = [name for name, param in model.named_parameters() if param.requires_grad]
    expected = float32_state_dict(model, optimizer)
    expected.update(zip(names, optimizer.ema_params()))
    expected["head.weight"] = expected["embedding.weight"]
    with optimizer.ema_weights():
        assert_same_values(float32_state_dict(model, optimizer, average=True), expected)
    exported = float32_state_dict(model, optimizer, average=True)
    assert_same_values(exported, expected)
    exported["head.weight"].zero_()
    assert optimizer.ema_params()[0].all()


def test_the_average_starts_from_weights_that_are_loaded_before_the_first_step(device):
    weights = float32_state_dict(*averaged("bf16-masters", device))
    model, optimizer = model_and_optimizer("adagrad", device, ema_decay=0.75)
    load_float32_state_dict(model, optimizer, weights)
    assert_same_values(float32_state_dict(model, optimizer, average=True), weights)
    start = optimizer.master_params()[0]
    expected = start.lerp(stepped(optimizer).master_params()[0], 0.25)
    torch.testing.assert_close(optimizer.ema_params()[0], expected)


@each_recipe
@pytest.mark.parametrize("steps", [0, 2])
def test_the_average_is_read_and_set_as_state(recipe, device, steps):
    model, optimizer = model_and_optimizer(recipe, device, ema_decay=0.75)
    step_together(optimizer, steps=steps)
    param = model.embedding.weight
    value = optimizer.get_state(param)["ema"]
    assert_same_values(value, optimizer.ema_params()[0].float())
    optimizer.set_state(param, ema=value.add_(1))
    expected = value.lerp(stepped(optimizer).master_params()[0], 0.25)
    torch.testing.assert_close(optimizer.ema_params()[0], expected, check_device=False)


@pytest.mark.parametrize("recipe", ["float32", "lean-on-host"])
@pytest.mark.parametrize("is_given", [False, True])
def test_after_pruning_the_average_starts_afresh_unless_it_is_given(recipe, device, is_given):
    model, optimizer = averaged(recipe, device)
    param = model.embedding.weight
    param.data, param.grad = param.data[:4].clone(), None
    with refused(optimizer, r"its ema has the shape \(11, 24\)"), optimizer.ema_weights():
        pytest.fail("the block was entered")
    state = {key: value[:4] for key, value in optimizer.get_state(param).items() if value.dim()}
    start = state["ema"] if is_given else param.detach().float().clone()
    optimizer.set_state(param, **{k: v for k, v in state.items() if is_given or k != "ema"})
    expected = start.lerp(stepped(optimizer).master_params()[0], 0.25)
    torch.testing.assert_close(optimizer.ema_params()[0], expected, check_device=False)


def test_a_captured_graph_goes_on_afterwards(device, monkeypatch):
    _, optimizer = model_and_optimizer("lean", device, ema_decay=0.75, capturable=True)
    give_grads(params_of(optimizer))
    replay = captured(optimizer, device, monkeypatch)
    eager = copy.deepcopy(optimizer)
    for ours, theirs in zip(params_of(optimizer), params_of(eager)):
        theirs.grad = ours.grad.clone()
    with optimizer.ema_weights():
        assert snapshot(optimizer) != snapshot(eager)
    replay()
    eager.step()
    assert snapshot(optimizer) == snapshot(eager)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16-masters", "lean-on-host"])
def test_the_gpu_needs_no_second_copy_of_the_model(recipe):
    layers = [nn.Linear(512, 512, bias=False) for _ in range(8)]
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    optimizer = stepped(optimizer_for(recipe, model.parameters(), ema_decay=0.5))
    with taking_at_most(512 * 512 * 4), optimizer.ema_weights():
        float32_state_dict(model, optimizer, average=True)
