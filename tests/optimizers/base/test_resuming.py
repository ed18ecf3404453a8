"""Whatever is saved loads and goes on like the live run. What has been damaged since does not."""

import copy
import math

import pytest
import torch

import fusedopt
from fusedopt.apex import FusedAdam
from reference import OPTIMIZERS, RULES, run_checked
from runs import clones, give_grads, make_params, snapshot, stepped


def assert_resumes(live, **options):
    params = live.param_groups[0]["params"]
    resumed = type(live)(twins := clones(params), **options)
    resumed.load_state_dict(copy.deepcopy(live.state_dict()))
    for _ in range(2):
        give_grads(params, twins)
        live.step()
        resumed.step()
    assert snapshot(resumed) == snapshot(live)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_after_the_model_is_cast(device, kind, master_weights, dtype):
    model = torch.nn.Linear(8, 8).to(device, torch.bfloat16)
    live = stepped(kind(model.parameters(), master_weights=master_weights))
    model.to(dtype)
    assert_resumes(live)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_master_weights_that_are_switched_on_with_a_resume(device, kind):
    params = make_params([50], device, torch.bfloat16)
    live = kind(params, master_weights=True)
    live.load_state_dict(stepped(kind(params, stochastic_rounding=True)).state_dict())
    assert "remainder" in live.state[params[0]]
    assert_resumes(stepped(live))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("saved_as", [None, torch.float64])
def test_narrower_moments_that_are_asked_for_on_resume(device, kind, saved_as):
    (p,) = make_params([50], device)
    saver = stepped(kind([p], state_dtype=saved_as))
    loader = kind([p], state_dtype=torch.bfloat16)
    loader.load_state_dict(saver.state_dict())
    for key in RULES[kind][1]:
        assert torch.equal(loader.state[p][key], saver.state[p][key].bfloat16())
    run_checked(loader)
    assert {loader.state[p][key].dtype for key in RULES[kind][1]} == {torch.bfloat16}


@pytest.mark.parametrize("kind", [*OPTIMIZERS, FusedAdam])
@pytest.mark.parametrize("has_stepped", [True, False])
def test_a_users_own_state_follows_its_parameter(device, kind, has_stepped):
    saver = kind(params := make_params([5], "cpu"))
    if has_stepped:
        stepped(saver)
    average = torch.randn(5, dtype=torch.float64)
    saver.state[params[0]].update(average=average, nested={"all": [average]}, note="text")
    saver.state["of no parameter"] = 3
    loader = kind(params := make_params([5], device))
    loader.load_state_dict(saver.state_dict())
    entry = stepped(loader).state[params[0]]
    for loaded in (entry["average"], entry["nested"]["all"][0]):
        assert loaded.device == params[0].device
        assert loaded.data_ptr() != average.data_ptr()
        assert torch.equal(loaded.cpu(), average)
    assert (entry["note"], loader.state["of no parameter"]) == ("text", 3)


def with_count(count):
    return lambda saved: saved["state"][1].update(step=count)


def with_option(**options):
    return lambda saved: saved["param_groups"][0].update(options)


def with_state(change):
    return lambda saved: saved.update(state=change(saved["state"]))


COUNTS = [
    math.nan,
    -3,
    math.inf,
    torch.tensor(math.nan),
    torch.tensor(-1.0),
    torch.ones(2),
    "3",
    None,
]
DAMAGES = [
    *[(with_count(count), "not a count") for count in COUNTS],
    (with_state(lambda state: {str(key): state[key] for key in state}), "keys into strings"),
    (with_option(params=["0", "1"]), "keys into strings"),
    (with_state(lambda state: list(state.values())), "state is a list"),
    (with_state(lambda state: {**state, 1: [1.0]}), "is a list"),
    (with_state(lambda state: {key + 2: state[key] for key in state}), "lists the key 2"),
    (with_option(params=[0, 0]), "twice"),
    (with_option(params=None), "list of groups, each with its params"),
    (lambda saved: saved.update(param_groups=saved["param_groups"][0]), "list of groups"),
    (with_option(fusedopt_format="one"), "format 'one'"),
    (with_option(lr=math.nan), "lr must be"),
    (with_option(lr="0.1"), "lr must be a number"),
    (with_option(master_weights="False"), "master_weights must be True or False"),
]


@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.Lion, FusedAdam])
@pytest.mark.parametrize(("damage", "message"), DAMAGES)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(kind, damage, message):
    optimizer = stepped(kind(make_params([5, 5], "cpu")))
    saved = copy.deepcopy(optimizer.state_dict())
    damage(saved)
    stepped(optimizer)
    before = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert (snapshot(optimizer), optimizer.state_dict()["param_groups"]) == before


@pytest.mark.parametrize("kind", [fusedopt.AdamW, FusedAdam])
@pytest.mark.parametrize("count", [math.nan, -3, torch.tensor([-1]), torch.ones(2), "3"], ids=repr)
def test_a_damaged_count_in_apexs_group_is_refused(kind, count):
    params = make_params([5], "cpu")
    saved = stepped(FusedAdam(params)).state_dict()
    saved["param_groups"][0]["step"] = count
    with pytest.raises(ValueError, match="not a count"):
        kind(params).load_state_dict(saved)
