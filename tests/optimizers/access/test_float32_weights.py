"""float32_state_dict and load_float32_state_dict, in one process."""

import copy

import pytest
import torch
from torch import nn

import fusedopt
from fusedopt import float32_state_dict, load_float32_state_dict
from optimizers.access.recipes import (
    Tied,
    captured,
    each_recipe,
    model_and_optimizer,
    optimizer_for,
    refused,
    taking_at_most,
    weight_error,
)
from runs import (
    assert_same_values,
    give_grads,
    params_of,
    snapshot,
    step_together,
    stepped,
    through_a_file,
    warnings_about,
)

TRAINED = ["embedding.weight", "head.bias", "norm.weight", "norm.bias"]


def random_weights():
    model = Tied()
    for param in model.parameters():
        param.detach().normal_()
    return model.state_dict()


@each_recipe
@pytest.mark.parametrize("steps", [0, 2])
def test_it_is_the_models_state_dict_with_the_master_weights(recipe, device, steps):
    model, optimizer = model_and_optimizer(recipe, device)
    step_together(optimizer, steps=steps)
    before, weights = snapshot(optimizer), float32_state_dict(model, optimizer)
    expected = copy.deepcopy(model).float().state_dict()
    expected.update(zip(TRAINED, optimizer.master_params()))
    expected["head.weight"] = expected["embedding.weight"]
    assert list(weights) == list(expected)
    assert_same_values(weights, expected)
    assert weights["head.weight"] is weights["embedding.weight"]
    Tied().load_state_dict(through_a_file(weights))
    for value in weights.values():
        assert (type(value), value.device.type, value.requires_grad) == (torch.Tensor, "cpu", False)
        value.zero_()
    assert snapshot(optimizer) == before
    assert model.frozen.weight.any()


@each_recipe
@pytest.mark.parametrize("steps", [0, 2])
def test_a_load_sets_every_tensor_and_keeps_the_moments(recipe, device, steps):
    model, optimizer = model_and_optimizer(recipe, device)
    step_together(optimizer, steps=steps)
    weights, states = random_weights(), list(map(optimizer.get_state, params_of(optimizer)))
    load_float32_state_dict(model, optimizer, weights)
    assert_same_values(
        optimizer.master_params(), [weights[n] for n in TRAINED], rtol=weight_error(recipe)
    )
    assert_same_values(list(map(optimizer.get_state, params_of(optimizer))), states)
    for name, value in model.state_dict().items():
        if name.startswith(("frozen", "norm.running", "norm.num")):
            assert_same_values(value, weights[name].to(value.dtype))


@pytest.mark.parametrize("recipe", ["bf16-masters", "fp16-masters", "lion-on-host", "adagrad"])
def test_a_run_that_starts_from_float32_weights_follows_the_float32_run(recipe, device):
    wide = Tied().to(device)
    theirs = optimizer_for(recipe, [p for p in wide.parameters() if p.requires_grad])
    model, ours = model_and_optimizer(recipe, device)
    load_float32_state_dict(model, ours, wide.state_dict())
    ours.load_state_dict(through_a_file(ours.state_dict()))  # As Accelerate's prepare does.
    step_together(ours, theirs)
    assert_same_values(ours.master_params(), theirs.master_params())


@pytest.mark.parametrize("recipe", ["lion-on-host", "adagrad", "lean", "apex-adam"])
def test_master_weights_go_from_one_rule_to_another(recipe, device):
    first, adam = model_and_optimizer("bf16-masters", device)
    weights = float32_state_dict(first, stepped(adam))
    model, optimizer = model_and_optimizer(recipe, device)
    load_float32_state_dict(model, optimizer, weights)
    assert_same_values(optimizer.master_params(), adam.master_params(), rtol=weight_error(recipe))


def test_a_load_leaves_no_low_bits_from_before_a_cast(device):
    model, optimizer = model_and_optimizer("bf16-masters", device)
    stepped(optimizer).zero_grad(set_to_none=True)
    weights = copy.deepcopy(model.float().state_dict())
    load_float32_state_dict(model, optimizer, weights)
    assert_same_values(optimizer.master_params(), [weights[name] for name in TRAINED])


@pytest.mark.parametrize(("recipe", "entries"), [("bf16", 0), ("float32", 0), ("lean", 4)])
def test_a_load_makes_state_only_where_trained_weights_have_low_bits(recipe, entries):
    model = model_and_optimizer(recipe, "cpu")[0]
    optimizer = optimizer_for(recipe, model.parameters())
    load_float32_state_dict(model, optimizer, random_weights())
    assert len(optimizer.state) == entries


@pytest.mark.parametrize("dropped", ["head.weight", "embedding.weight"])
def test_one_name_of_a_tied_weight_is_enough(dropped):
    model, optimizer = model_and_optimizer("bf16-masters", "cpu")
    weights = random_weights()
    expected = weights.pop(dropped)
    load_float32_state_dict(model, optimizer, weights)
    assert_same_values(optimizer.master_params()[0], expected)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"norm.bias": None}, "it lacks 'norm.bias'"),
        ({"module.norm.bias": torch.ones(24)}, "the model has no 'module.norm.bias'"),
        ({"norm.bias": torch.ones(1)}, r"norm.bias has the shape \(1,\), and the model's has \(24"),
        ({"norm.running_var": torch.ones(25)}, "running_var has the shape"),
        ({"norm.running_var": torch.ones(24) * 1j}, "running_var is torch.complex64"),
        ({"norm.bias": torch.ones(24, dtype=torch.int8)}, "is torch.int8"),
        ({"norm.bias": torch.ones(24, device="meta")}, "is a meta tensor"),
        ({"norm.bias": torch.ones(24).to_sparse()}, "has the layout torch.sparse_coo"),
        ({"norm.bias": [0.0] * 24}, "is a list, not a tensor"),
        ({"head.weight": torch.ones(11, 24)}, "head.weight differ, but the model ties them"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(device, steps, change, cause):
    model, optimizer = model_and_optimizer("lean", device)
    step_together(optimizer, steps=steps)
    before = copy.deepcopy(model.state_dict())
    weights = {k: v for k, v in {**random_weights(), **change}.items() if v is not None}
    with refused(optimizer, f"{cause}.*Nothing was changed"):
        load_float32_state_dict(model, optimizer, weights)
    assert_same_values(model.state_dict(), before)


def test_the_wrong_objects_are_refused():
    model, optimizer = model_and_optimizer("lean", "cpu")
    with pytest.raises(TypeError, match=r"one of fusedopt's.*torch\.optim\.sgd\.SGD"):
        float32_state_dict(model, torch.optim.SGD(model.parameters(), lr=1))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        float32_state_dict(model.state_dict(), optimizer)
    with pytest.raises(ValueError, match="none of the optimizer's parameters is in this model"):
        float32_state_dict(copy.deepcopy(model), optimizer)
    with pytest.raises(ValueError, match="a state_dict is a dict, not a str"):
        load_float32_state_dict(model, optimizer, "model.pt")
    model.frozen.to("meta")
    with refused(optimizer, r"the model's frozen\.weight is a meta tensor"):
        load_float32_state_dict(model, optimizer, random_weights())


def test_state_of_an_earlier_shape_is_refused():
    model, optimizer = model_and_optimizer("lean", "cpu")
    stepped(optimizer)
    model.head.bias.data = model.head.bias.data[:1]
    with refused(optimizer, r"cannot read the master weights of parameter 1.*shape \(11,\)"):
        float32_state_dict(model, optimizer)


def test_an_optimizer_may_serve_several_models():
    models = [nn.Linear(3, 3, bias=False).bfloat16() for _ in range(2)]
    optimizer = stepped(optimizer_for("lean", [model.weight for model in models]))
    weights = [float32_state_dict(model, optimizer)["weight"] for model in models]
    assert_same_values(weights, optimizer.master_params())


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wider_weights_are_not_narrowed(dtype):
    model = nn.ParameterList([nn.Parameter(torch.randn(5, dtype=dtype))])
    optimizer = fusedopt.AdamW(model.parameters(), master_weights=True)
    weights = float32_state_dict(model, stepped(optimizer))
    assert_same_values(weights, model.state_dict())
    load_float32_state_dict(model, stepped(optimizer), weights)
    assert_same_values(weights, model.state_dict())


def test_a_channels_last_model_gives_and_takes_contiguous_tensors(device):
    wide = nn.Conv2d(3, 4, 3)
    model = nn.Conv2d(3, 4, 3).to(device, torch.bfloat16, memory_format=torch.channels_last)
    optimizer = optimizer_for("bf16-masters", model.parameters())
    load_float32_state_dict(model, optimizer, wide.state_dict())
    weights = float32_state_dict(model, optimizer)
    assert_same_values(weights, wide.state_dict())
    assert weights["weight"].is_contiguous()
    assert not model.weight.is_contiguous()


class Noted(nn.Linear):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_a_modules_extra_state_comes_along():
    source, target = Noted(2, 2), Noted(2, 2)
    source.notes = ["first"]
    weights = float32_state_dict(source, fusedopt.Lion(source.parameters()))
    source.notes.append("later")
    load_float32_state_dict(target, fusedopt.Lion(target.parameters()), weights)
    assert target.notes == ["first"]


def test_a_hook_that_hides_a_trained_parameter_is_refused():
    model, optimizer = model_and_optimizer("lean", "cpu")
    model._register_state_dict_hook(lambda _, each, *__: {k: v.clone() for k, v in each.items()})
    with pytest.raises(ValueError, match=r"drops or copies the parameter embedding\.weight"):
        float32_state_dict(model, optimizer)


@pytest.mark.needs_torch(2, 1)
def test_a_compiled_model_has_the_names_of_its_own_state_dict():
    model, optimizer = model_and_optimizer("bf16-masters", "cpu")
    compiled = torch.compile(model, backend="eager")
    weights = dict(zip(compiled.state_dict(), random_weights().values()))
    load_float32_state_dict(compiled, optimizer, weights)
    exported = float32_state_dict(compiled, optimizer)
    assert list(exported) == list(weights)
    assert_same_values(next(iter(exported.values())), next(iter(weights.values())))


def test_a_captured_graph_goes_on_from_the_weights_that_are_loaded(device, monkeypatch):
    runs = [model_and_optimizer("lean", device, capturable=True) for _ in range(2)]
    (_, graphed), (_, eager) = runs
    give_grads(params_of(graphed), params_of(eager))
    replay = captured(graphed, device, monkeypatch)
    eager.step()
    eager.step()
    weights = random_weights()
    with warnings_about("capture it again") as seen:
        for run in runs:
            load_float32_state_dict(*run, weights)
        replay()
    eager.step()
    assert not seen
    assert snapshot(graphed) == snapshot(eager)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16-masters", "lean-on-host"])
def test_both_take_no_more_gpu_memory_than_one_tensor(recipe):
    layers = [nn.Linear(512, 512, bias=False) for _ in range(8)]
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    optimizer = stepped(optimizer_for(recipe, model.parameters()))
    with taking_at_most(512 * 512 * 4):
        load_float32_state_dict(model, optimizer, float32_state_dict(model, optimizer))
