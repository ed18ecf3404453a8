"""SGD beside torch's, and with its one array absent."""

import copy

import pytest
import torch

import fusedopt
from fusedopt.apex import FusedSGD
from runs import (
    SHAPES,
    clones,
    give_grads,
    make_params,
    ones,
    params_of,
    pushed,
    snapshot,
    step_together,
    through_a_file,
)

OPTIONS = [
    {},
    {"weight_decay": 0.1, "maximize": True},
    {"momentum": 0.9},
    {"momentum": 0.9, "dampening": 0.5, "weight_decay": 1e-2},
    {"momentum": 0.8, "nesterov": True, "weight_decay": 1e-2},
]


def pair(device, dtype=torch.float32, **options):
    params = make_params(SHAPES, device, dtype)
    theirs = torch.optim.SGD(clones(params), lr=0.1, foreach=False, **options)
    return fusedopt.SGD(params, lr=0.1, **options), theirs


def assert_same_run(ours, theirs):
    step_together(ours, theirs)
    torch.testing.assert_close(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_gives_torchs_result(device, dtype, options):
    assert_same_run(*pair(device, dtype, **options))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("order", [1, -1], ids=["to torch", "from torch"])
def test_checkpoints_go_both_ways(device, options, order):
    source = pair(device, **options)[::order][0]
    step_together(source)
    kind = torch.optim.SGD if order == 1 else fusedopt.SGD
    target = kind(clones(params_of(source)), lr=5.0)
    target.load_state_dict(through_a_file(source.state_dict()))
    assert_same_run(source, target)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_the_none_that_older_torch_saves_is_no_buffer(momentum):
    ours, theirs = pair("cpu", momentum=momentum, dampening=0.5)
    saved = theirs.state_dict()
    saved["state"] = {key: {"momentum_buffer": None} for key in range(len(SHAPES))}
    ours.load_state_dict(saved)
    assert_same_run(ours, theirs)


@pytest.mark.parametrize("state_dtype", [None, "int8", "bfloat16"])
@pytest.mark.parametrize("state_device", [None, "cpu"])
def test_without_momentum_it_keeps_only_a_count(device, state_dtype, state_device):
    options = {"state_dtype": state_dtype, "state_device": state_device}
    optimizer = pushed(fusedopt.SGD(params := ones(device=device), 0.25, **options))
    assert optimizer.state[params[0]].keys() == {"step"}
    assert params[0].eq(0.75).all()


def test_without_momentum_small_updates_count_in_bf16(device):
    (p,) = params = ones(torch.bfloat16, 20_000, device)
    pushed(fusedopt.SGD(params, 1e-4), steps=100)
    assert p.float().mean().item() == pytest.approx(0.99, abs=5e-4)


def test_dampening_is_skipped_wherever_there_was_no_buffer(device):
    both = pair(device, dampening=0.5)
    for momentum in 0, 0.9, 0, 0.5:
        for each in both:
            each.param_groups[0]["momentum"] = momentum
        assert_same_run(*both)
    for each in both:
        del each.state[params_of(each)[2]]["momentum_buffer"]
    assert_same_run(*both)


def test_8_bit_momentum_can_be_switched_on_and_off(device):
    optimizer = fusedopt.SGD(params := ones(device=device), 1.0, dampening=0.5, state_dtype="int8")
    for momentum, weight in (0, 0), (0.5, -1), (0, -2), (0.25, -2.75):
        optimizer.param_groups[0]["momentum"] = momentum
        pushed(optimizer)
        torch.testing.assert_close(params[0], torch.full_like(params[0], weight))


def test_a_skipped_first_step_does_not_use_up_the_undamped_one(device):
    options = {"lr": 1.0, "momentum": 0.9, "dampening": 0.5, "max_grad_norm": 1e9}
    optimizer = pushed(fusedopt.SGD(params := ones(device=device), **options), torch.nan)
    pushed(optimizer)
    assert params[0].eq(0).all()


def test_one_cycle_schedules_its_momentum():
    both = pair("cpu", momentum=0.9)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, 9) for each in both]
    for _ in range(8):
        assert_same_run(*both)
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sparse_gradients_give_torchs_result_also_from_its_checkpoint(device, momentum):
    tables = [torch.nn.Embedding(10, 4, sparse=True, device=device)]
    tables.append(copy.deepcopy(tables[0]))
    kinds = fusedopt.SGD, torch.optim.SGD
    both = [k(t.parameters(), 0.1, momentum, foreach=False) for k, t in zip(kinds, tables)]
    for rows in [1, 3, 3], [3, 7], [9, 0], [2]:
        for table, optimizer in zip(tables, both):
            optimizer.zero_grad()
            table(torch.tensor(rows, device=device)).square().sum().backward()
            optimizer.step()
        torch.testing.assert_close(tables[0].weight, tables[1].weight)
        if 7 in rows:
            both[0].load_state_dict(both[1].state_dict())


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        torch.optim.Adadelta,
        lambda params: torch.optim.RMSprop(params, momentum=0.9),
        fusedopt.Lion,
        lambda params: fusedopt.Adagrad(params, state_dtype="int8"),
    ],
)
def test_another_rules_state_is_refused(make):
    optimizer = pushed(fusedopt.SGD(ones(), momentum=0.9))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="another update rule"):
        optimizer.load_state_dict(pushed(make(ones())).state_dict())
    assert snapshot(optimizer) == before


def test_another_rule_keeps_a_key_of_the_users_own_that_is_named_momentum():
    saved = pushed(fusedopt.AdamW([{"params": ones(), "momentum": 0.937}])).state_dict()
    (optimizer := fusedopt.AdamW(ones())).load_state_dict(saved)
    assert optimizer.param_groups[0]["momentum"] == 0.937


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nesterov": True}, "Nesterov"),
        ({"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "Nesterov"),
        ({"momentum": -0.1}, "momentum must be at least 0"),
        ({"momentum": "0.9"}, "momentum must be a number"),
        ({"momentum": 0.9, "nesterov": "False"}, "nesterov must be True or False"),
    ],
)
@pytest.mark.parametrize("kind", [fusedopt.SGD, FusedSGD])
def test_bad_options_are_named(kind, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(ones(), 0.1, **options)


@pytest.mark.parametrize("options", [each for each in OPTIONS if "maximize" not in each], ids=str)
def test_apexs_class_is_torchs_by_default(device, options):
    theirs = pair(device, **options)[1]
    step_together(theirs)
    ours = FusedSGD(clones(params_of(theirs)), 0.1, **options)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert_same_run(copy.deepcopy(ours), theirs)


def test_apexs_class_can_keep_the_decay_out_of_the_momentum(device):
    (p,) = params = ones(device=device)
    optimizer = FusedSGD(params, 0.5, 0.5, weight_decay=0.5, wd_after_momentum=True)
    pushed(optimizer, steps=2)
    assert optimizer.state[p]["momentum_buffer"].eq(1.5).all()
    assert p.eq(0.25 - 0.5 * (1.5 + 0.5 * 0.25)).all()


def test_apexs_class_keeps_apexs_habits():
    (p,) = params = ones(torch.bfloat16)
    pushed(optimizer := FusedSGD(params, 1e-4), steps=50)
    assert p.eq(1).all()  # It rounds to the nearest.
    give_grads(params)
    optimizer.zero_grad()
    assert not p.grad.any()
