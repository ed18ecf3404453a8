import pytest
import torch
from torch import nn

import fusedopt


def sorted_names(model):
    names = {param: name for name, param in model.named_parameters()}
    found = {}
    for group in fusedopt.muon_groups(model):
        kind = (
            "flatten"
            if group.get("flatten")
            else "muon"
            if group.get("use_muon", True)
            else "adamw"
        )
        found[kind] = [names[param] for param in group["params"]]
    return found


def test_the_last_layer_of_a_plain_model_is_its_output():
    layers = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.Conv2d(4, 4, 3), nn.LayerNorm((4, 4))
    model = nn.Sequential(
        *layers, nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 9), nn.LayerNorm(9)
    )
    model[5].requires_grad_(False)
    found = sorted_names(model)
    assert (found["muon"], found["flatten"]) == (["2.weight", "4.weight"], ["1.weight"])
    assert {"0.weight", "3.weight", "4.bias", "6.weight"} < set(found["adamw"])
    assert not any(name.startswith("5") for name in found["adamw"])


def test_tables_that_are_plain_parameters_stay_out():
    model = nn.ModuleDict({"head": nn.Linear(4, 2), "hidden": nn.Linear(4, 4)})
    for name, shape in {
        "pos_embed": (1, 5, 4),
        "cls_token": (1, 2, 4),
        "scale": (4, 1, 1),
        "A_log": (4, 4),
    }.items():
        model.register_parameter(name, nn.Parameter(torch.ones(shape)))
    assert sorted_names(model)["muon"] == ["hidden.weight"]


@pytest.mark.parametrize("name", ["output", "fc", "value_head", "head_dist"])
def test_an_output_layer_is_known_by_its_name_wherever_it_is_registered(name):
    block = nn.ModuleDict({each: nn.Linear(4, 4, bias=False) for each in ("fc", "output")})
    model = nn.ModuleDict({name: nn.Linear(4, 9, bias=False), "block": block})
    assert sorted_names(model)["adamw"] == [f"{name}.weight"]


def test_a_convolution_under_a_parametrization_is_flattened():
    convolution = nn.utils.parametrizations.spectral_norm(nn.Conv1d(4, 4, 3))
    found = sorted_names(nn.Sequential(convolution, nn.Linear(4, 4)))
    assert found["flatten"] == ["0.parametrizations.weight.original"]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_language_model_keeps_its_embeddings_and_output_out(is_tied):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=is_tied, **sizes)
    model = transformers.LlamaForCausalLM(config)
    projections = [name for name, _ in model.named_parameters() if "_proj" in name]
    assert len(projections) == 14
    assert sorted_names(model)["muon"] == projections


def test_parameters_in_the_place_of_the_model_are_refused():
    with pytest.raises(TypeError, match="takes the model itself"):
        fusedopt.muon_groups(nn.Linear(2, 2).parameters())
