"""Options as config tools, NumPy, frameworks and schedulers give them."""

import copy
import enum
import json
import math
from fractions import Fraction

import numpy
import pytest
import torch

import fusedopt
from fusedopt.apex import FusedAdam, FusedLAMB
from reference import OPTIMIZERS, checked_step
from runs import clones, give_grads, make_params, snapshot, stepped, through_a_file, warnings_about

CLASSES = [*OPTIMIZERS, FusedAdam, FusedLAMB]


def stored(optimizer):
    """What a careful reader gets. The groups must also hold nothing that JSON lacks."""
    assert_builtin(optimizer.state_dict()["param_groups"])
    return through_a_file(optimizer.state_dict())


def assert_builtin(value):
    assert type(value) in (type(None), bool, int, float, str, list, tuple, dict), repr(value)
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            assert_builtin(item)


def from_a_config(value):
    omegaconf = pytest.importorskip("omegaconf")
    config = {"source": value, "token": "private", "option": "${source}"}
    return omegaconf.OmegaConf.create(config).option


def from_a_subclass(value):
    if isinstance(value, tuple):
        return type("Pair", (list,), {})(map(from_a_subclass, value))
    return enum.Enum("Choice", {"only": value}, type=type(value)).only


SPELLINGS = {
    "config": from_a_config,
    "numpy scalar": lambda value: numpy.float32(value),
    "numpy array": numpy.array,
    "subclass": from_a_subclass,
    "fraction": lambda value: (
        tuple(map(Fraction, value)) if type(value) is tuple else Fraction(value)
    ),
}


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("entry", ["constructor", "group", "added group", "assigned", "loaded"])
def test_any_spelling_steps_and_saves_like_plain_values(kind, spelling, entry):
    options = {"lr": 0.125, "weight_decay": 0.25}
    own = {"betas": (0.5, 0.75), "eps": 0.5, "momentum": 0.5}
    options.update({key: own[key] for key in own if key in kind._own_options})
    spelt = {key: SPELLINGS[spelling](value) for key, value in options.items()}
    first = make_params([5], "cpu")
    second = clones(first)
    control = kind(first, **options)
    if entry == "constructor":
        optimizer = kind(second, **spelt)
        assert_builtin(optimizer.defaults)
    elif entry == "group":
        optimizer = kind([{"params": second, **spelt}])
    elif entry == "added group":
        optimizer = kind([{"params": []}])
        optimizer.add_param_group({"params": second, **spelt})
    elif entry == "assigned":
        optimizer = kind(second)
        optimizer.param_groups[0].update(spelt)
    else:
        optimizer = kind(second)
        checkpoint = optimizer.state_dict()
        checkpoint["param_groups"][0].update(spelt)
        optimizer.load_state_dict(checkpoint)
    if entry != "assigned":
        assert_builtin({**optimizer.param_groups[-1], "params": None})

    give_grads(first, second)
    control.step()
    optimizer.step()
    assert snapshot(optimizer) == snapshot(control)
    saved = stored(optimizer)["param_groups"][-1]
    assert json.dumps([saved[key] for key in options]) == json.dumps(list(options.values()))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_numpys_switches_seeds_and_dtypes(kind):
    options = {"maximize": numpy.True_, "seed": numpy.int64(7), "max_grad_norm": numpy.int32(2)}
    for dtype in (numpy.dtype("float64"), numpy.float64, numpy.str_("float64")):
        optimizer = stepped(kind(make_params([5], "cpu"), **options, state_dtype=dtype))
        (saved,) = stored(optimizer)["param_groups"]
        assert [saved[key] for key in (*options, "state_dtype")] == [True, 7, 2, "float64"]


def test_plain_values_tensors_and_dtypes_stay_as_given():
    options = {"lr": torch.tensor(0.1), "betas": [0.9, 0.95], "state_dtype": torch.bfloat16}
    optimizer = stepped(fusedopt.AdamW(make_params([5], "cpu"), **options, max_grad_norm=0))
    optimizer.state_dict()
    for group in (optimizer.defaults, *optimizer.param_groups):
        assert group["lr"] is options["lr"]
        assert group["betas"] == [0.9, 0.95]
        assert group["state_dtype"] is torch.bfloat16
        assert group["max_grad_norm"] == 0


@pytest.mark.parametrize("container", [list, numpy.array, torch.tensor, from_a_config])
def test_betas_that_are_changed_in_place_take_effect(container):
    (p,) = make_params([5], "cpu")
    optimizer = fusedopt.Adam([p])
    betas = optimizer.param_groups[0]["betas"] = container([0.5, 0.5])
    p.grad = torch.ones_like(p)
    optimizer.step()
    betas[0] = 0.25
    optimizer.step()
    assert optimizer.state[p]["exp_avg"].tolist() == [0.25 * 0.5 + 0.75] * 5


def test_a_users_own_keys_stay_theirs_and_are_saved_plain():
    own = {"history": [], "config": from_a_config({"decay": [1, 2]}), "scales": numpy.ones(2)}
    optimizer = stepped(fusedopt.AdamW([{"params": make_params([5], "cpu"), **own}]))
    (saved,) = stored(optimizer)["param_groups"]
    assert [saved[key] for key in own] == [[], {"decay": [1, 2]}, [1.0, 1.0]]
    assert all(optimizer.param_groups[0][key] is value for key, value in own.items())


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("name", [torch.bfloat16, "bfloat16", "torch.bfloat16", "bf16", " BF16 "])
def test_a_dtype_by_any_name(kind, name):
    (p,) = make_params([5], "cpu")
    saved = stored(stepped(kind([p], state_dtype=name)))
    assert saved["param_groups"][0]["state_dtype"] == "bfloat16"
    resumed = kind([p])
    resumed.load_state_dict(saved)
    dtypes = {value.dtype for key, value in stepped(resumed).state[p].items() if key != "step"}
    assert dtypes == {torch.bfloat16}
    assert resumed.param_groups[0]["state_dtype"] is torch.bfloat16


@pytest.mark.parametrize("name", ["", "bfloat", "nn", "None", 16, torch.Tensor])
def test_what_names_no_dtype_is_refused(name):
    with pytest.raises(ValueError, match="state_dtype must be one of"):
        fusedopt.AdamW(make_params([5], "cpu"), state_dtype=name)


@pytest.mark.parametrize("kind", [*OPTIMIZERS, FusedLAMB])
@pytest.mark.parametrize("zero", [0, 0.0, numpy.float32(0), torch.tensor(0.0)], ids=repr)
def test_a_limit_of_zero_means_no_clipping(device, kind, zero):
    first = make_params([500], device)
    second = clones(first)
    control, optimizer = kind(first, max_grad_norm=None), kind(second, max_grad_norm=zero)
    give_grads(first, second)
    control.step()
    optimizer.step()
    assert snapshot(optimizer) == snapshot(control)
    assert optimizer.grad_norm is None


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("hint", [True, False, None])
def test_every_class_takes_the_hints(kind, hint):
    params = make_params([5], "cpu")
    give_grads(params)
    checked_step(kind(params, fused=hint, foreach=hint, capturable=hint, differentiable=False))


@pytest.mark.parametrize("kind", CLASSES)
def test_every_class_can_be_made_from_its_defaults(kind):
    params = make_params([5], "cpu")
    fresh, used = kind(params, lr=0.5), stepped(kind(params, lr=0.5))
    used.load_state_dict(used.state_dict())
    for original in (fresh, used, copy.deepcopy(used)):
        again = stepped(kind(params, **original.defaults))
        assert fresh.defaults.items() <= again.defaults.items()


@pytest.mark.parametrize("kind", [fusedopt.Adam, fusedopt.AdamW, fusedopt.Adagrad])
def test_a_schedule_past_its_end_steps_as_in_torch_with_one_warning(device, kind):
    first = make_params([50], device)
    second = clones(first)
    optimizers = kind(first), getattr(torch.optim, kind.__name__)(second)
    shape = {"total_steps": 10, "anneal_strategy": "linear", "cycle_momentum": False}
    schedules = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, **shape) for each in optimizers]
    with warnings_about("lr is below zero") as seen:
        for number in range(13):
            give_grads(first, second)
            for optimizer, schedule in zip(optimizers, schedules):
                optimizer.step()
                if number < 10:
                    schedule.step()
        optimizers[0].load_state_dict(optimizers[0].state_dict())
    assert optimizers[0].param_groups[0]["lr"] < -0.01
    torch.testing.assert_close(first, second)
    assert len(seen) == 1


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_a_scheduled_value_may_be_negative_but_must_be_finite(kind, name):
    optimizer = stepped(kind(make_params([5], "cpu"), lr=0.1))
    optimizer.param_groups[0][name] = -0.25
    with pytest.warns(UserWarning, match=f"{name} is below zero"):
        checked_step(optimizer)
    for bad in (math.nan, -math.inf):
        optimizer.param_groups[0][name] = bad
        with pytest.raises(ValueError, match=f"{name} must be"):
            optimizer.step()


@pytest.mark.parametrize(
    ("kind", "decays", "options", "warnings_due"),
    [
        (fusedopt.LAMB, [0, 0.0], {}, 1),
        (fusedopt.LAMB, [0, 0.1], {}, 0),
        (fusedopt.LAMB, [0, 0], {"always_adapt": True}, 0),
        (FusedLAMB, [0, 0], {}, 1),
        (FusedLAMB, [0, 0], {"use_nvlamb": True}, 0),
    ],
)
def test_a_lamb_that_adapts_nothing_says_so_once(kind, decays, options, warnings_due):
    groups = [{"params": make_params([5], "cpu"), "weight_decay": decay} for decay in decays]
    with warnings_about("always_adapt") as seen:
        stepped(stepped(kind(groups, **options)))
    assert len(seen) == warnings_due
