import copy
import itertools
from pathlib import Path

import pytest
import torch

import fusedopt
from fusedopt._compat import RELEASE
from reference import OPTIMIZERS, run_checked
from runs import SHAPES, clones, make_params, snapshot, step_together, through_a_file

FIXTURES = sorted((Path(__file__).parents[2] / "data" / "checkpoints").glob("*.pt"))
STORAGES = [
    (torch.float32, {}),
    (torch.complex64, {}),
    (torch.float16, {}),
    (torch.float16, {"master_weights": True}),
    (torch.bfloat16, {"master_weights": True}),
    (torch.bfloat16, {"stochastic_rounding": True, "seed": 5}),
    (torch.bfloat16, {"state_dtype": torch.float32}),
    (torch.float32, {"state_dtype": torch.bfloat16}),
    (torch.bfloat16, {"master_weights": True, "master_bits": 24}),
]


@pytest.mark.parametrize(
    ("optimizer", "dtype", "options"),
    [
        *((optimizer, *storage) for optimizer in OPTIMIZERS[1:] for storage in STORAGES),
        *(
            (optimizer, dtype, {**options, "state_dtype": "int8"})
            for optimizer in (fusedopt.AdamW, fusedopt.LAMB)
            for dtype, options in STORAGES
            if not dtype.is_complex
        ),
    ],
)
@pytest.mark.parametrize("model_first", [True, False])
def test_a_resumed_run_is_bit_identical(device, optimizer, dtype, options, model_first):
    params, fresh = (make_params(SHAPES, device, dtype) for _ in range(2))
    original, resumed = optimizer(params, lr=0.01, max_grad_norm=2.0, **options), optimizer(fresh)
    step_together(original)
    if not model_first:
        resumed.load_state_dict(through_a_file(original.state_dict()))
    for p, saved in zip(fresh, params):
        p.data.copy_(saved.data)
    if model_first:
        resumed.load_state_dict(through_a_file(original.state_dict()))
    step_together(original, resumed)
    assert snapshot(resumed) == snapshot(original)


@pytest.mark.parametrize("to_torch", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *itertools.product(["Adam", "AdamW"], [{}, {"foreach": True}, {"amsgrad": True}]),
        *itertools.product(["Adagrad"], [{}, {"foreach": True, "lr_decay": 0.1}]),
    ],
    ids=str,
)
def test_checkpoints_pass_to_and_from_torch(device, name, to_torch, options):
    ours = make_params(SHAPES, device)
    theirs = clones(ours)
    source, target = (
        getattr(module, name)(params, weight_decay=0.1, **options)
        for module, params in ((fusedopt, ours), (torch.optim, theirs))[:: 1 if to_torch else -1]
    )
    step_together(source)
    for p, saved in zip(*(o.param_groups[0]["params"] for o in (target, source))):
        p.data.copy_(saved.data)
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    step_together(source, target)
    torch.testing.assert_close(ours, theirs)


def test_lion_goes_on_from_a_checkpoint_of_lion_pytorch(device):
    theirs = make_params([(5, 7), 9], device)
    source = pytest.importorskip("lion_pytorch").Lion(theirs, lr=0.01, weight_decay=0.1)
    step_together(source)
    target = fusedopt.Lion(ours := clones(theirs))
    target.load_state_dict(through_a_file(source.state_dict()))
    step_together(source, target)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (torch.optim.Adam, fusedopt.Lion),
        *itertools.permutations([fusedopt.AdamW, fusedopt.Lion, fusedopt.Adagrad], 2),
    ],
)
def test_a_checkpoint_of_another_rule_is_refused(saver, loader):
    step_together(source := saver(make_params([3], "cpu")))
    with pytest.raises(ValueError, match=r"but no (exp_avg|sum)|belongs to another update rule"):
        loader(make_params([3], "cpu")).load_state_dict(source.state_dict())


@pytest.mark.parametrize("mistake", ["optimizer.pt", None])
def test_what_is_no_dict_is_refused(mistake):
    with pytest.raises(ValueError, match=f"a dict, not a {type(mistake).__name__}"):
        fusedopt.AdamW(make_params([3], "cpu")).load_state_dict(mistake)


@pytest.mark.parametrize("capturable", [True, False])
def test_counts_are_exported_where_torch_keeps_them(device, capturable):
    optimizer = fusedopt.AdamW(make_params([3], device), capturable=capturable)
    run_checked(optimizer)
    assert optimizer.state_dict()["state"][0]["step"].device.type == (
        device if capturable else "cpu"
    )
    assert next(iter(optimizer.state.values()))["step"].device.type == device


@pytest.mark.parametrize(
    "step", [3, 3.0, torch.tensor(3), torch.tensor([3.0], dtype=torch.float64)]
)
def test_any_kind_of_count_and_state_in_another_layout(device, step):
    original = fusedopt.AdamW(make_params([(5, 7)], device))
    step_together(original)
    checkpoint = through_a_file(original.state_dict())
    entry = checkpoint["state"][0]
    entry.update(step=step, exp_avg=entry["exp_avg"].t().contiguous().t())
    resumed = fusedopt.AdamW(clones(original.param_groups[0]["params"]))
    resumed.load_state_dict(checkpoint)
    step_together(original, resumed)
    assert snapshot(resumed) == snapshot(original)


@pytest.mark.parametrize(
    ("dtype", "saved", "kept"),
    [
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (torch.float16, torch.float16, torch.float32),
        (torch.bfloat16, torch.float16, torch.float32),
    ],
)
def test_no_state_is_cast_down(device, dtype, saved, kept):
    source = torch.optim.AdamW(make_params([50], device), eps=1e-3)
    step_together(source)
    for entry in source.state.values():
        entry.update({key: entry[key].to(saved) for key in ("exp_avg", "exp_avg_sq")})
    (p,) = make_params([50], device, dtype)
    optimizer = fusedopt.AdamW([p])
    optimizer.load_state_dict(source.state_dict())
    assert optimizer.state[p]["exp_avg"].dtype == kept
    assert (optimizer.state[p]["exp_avg"] == source.state_dict()["state"][0]["exp_avg"]).all()
    run_checked(optimizer)


def test_loading_keeps_execution_flags_and_options_that_the_checkpoint_lacks(device):
    source = torch.optim.AdamW(make_params([3], device), lr=0.5, foreach=True)
    lr = torch.tensor(0.1, device=device)
    optimizer = fusedopt.AdamW(make_params([3], device), lr, capturable=True, max_grad_norm=2.0)
    optimizer.load_state_dict(source.state_dict())
    group = optimizer.param_groups[0]
    assert (group["capturable"], group["foreach"], group["max_grad_norm"]) == (True, None, 2.0)
    assert (group["lr"].device, group["lr"].item()) == (lr.device, 0.5)


def test_loaded_state_is_a_copy(device):
    source = fusedopt.AdamW(make_params([3], device), fused=True)
    step_together(source)
    before = snapshot(source)
    target = fusedopt.AdamW(make_params([3], device))
    target.load_state_dict(source.state_dict())
    step_together(target)
    assert snapshot(source) == before


@pytest.mark.parametrize(
    ("counts", "group_count"), [([0, 0, 5], None), ([None] * 3, 5)], ids=["deepspeed", "apex"]
)
def test_counts_that_other_optimizers_share(counts, group_count):
    optimizer = fusedopt.AdamW(make_params([2, 2, 2], "cpu"))
    state = {i: {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2)} for i in range(3)}
    for entry, count in zip(state.values(), counts):
        entry.update({} if count is None else {"step": count})
    group = {"params": [0, 1, 2], **({"step": group_count} if group_count else {})}
    optimizer.load_state_dict({"state": state, "param_groups": [group]})
    assert [int(entry["step"]) for entry in optimizer.state.values()] == [5, 5, 5]


def as_saved_by_sgd(checkpoint):
    checkpoint["state"][1] = {"momentum_buffer": 0}
    del checkpoint["param_groups"][0]["fusedopt_format"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["state"][1].update(exp_avg=torch.ones(9)), r"parameter 1 .* shape \(9,\)"),
        (lambda c: c["state"][1].pop("exp_avg_sq"), "parameter 1 .* no exp_avg_sq"),
        (lambda c: c["state"][1].update(step="many"), "parameter 1 .* not a count"),
        (as_saved_by_sgd, "momentum_buffer but no"),
        (lambda c: c["param_groups"][0]["params"].pop(), r"have \[1\] parameters"),
        (lambda c: c["param_groups"][0].update(lr=torch.nan), "lr must be"),
        (lambda c: c["param_groups"][0].update(fusedopt_format=99), "format 99.* upgrade"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(damage, message):
    optimizer = fusedopt.AdamW(make_params([3, 4], "cpu"))
    step_together(optimizer)
    checkpoint = through_a_file(optimizer.state_dict())
    step_together(optimizer)
    before = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    damage(checkpoint)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert (snapshot(optimizer), optimizer.state_dict()["param_groups"]) == before


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_checkpoints_carry_the_format_version(optimizer):
    (group,) = optimizer(make_params([1], "cpu")).state_dict()["param_groups"]
    assert group["fusedopt_format"] == 1


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_checkpoints_of_released_formats_open_whole(device, path):
    """These files are never rewritten: they stand for what users have stored."""
    fixture = torch.load(path, weights_only=RELEASE >= (2, 0))
    params = [p.to(device).requires_grad_() for p in fixture["params"]]
    home = fusedopt.apex if fixture["class"].startswith("Fused") else fusedopt
    optimizer = getattr(home, fixture["class"])(params)
    optimizer.load_state_dict(fixture["checkpoint"])
    loaded = through_a_file(optimizer.state_dict())
    stored = {
        key: {name: torch.as_tensor(value) for name, value in entry.items()}
        for key, entry in fixture["checkpoint"]["state"].items()
    }
    torch.testing.assert_close(loaded["state"], stored, rtol=0, atol=0)
    # Format 1 holds a dtype as the live groups do, and later ones by name.
    groups = optimizer.param_groups if path.stem.startswith("format1") else loaded["param_groups"]
    for group, saved in zip(groups, fixture["checkpoint"]["param_groups"]):
        unasked = [
            key for key in ("stochastic_rounding", "master_weights") if saved.get(key) is False
        ]
        assert not any(group[key] for key in unasked)
        assert {**group, **dict.fromkeys(unasked, False), "params": saved["params"]} == saved

    for group in optimizer.param_groups:  # As they rounded then.
        group["stochastic_rounding"] = bool(group.get("stochastic_rounding"))
    for p, grad in zip(params, fixture["next_grads"]):
        p.grad = grad.to(device)
    optimizer.step()
    masters = [master.cpu() for master in optimizer.master_params()]
    torch.testing.assert_close(masters, fixture["next_masters"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB, fusedopt.apex.FusedAdam])
def test_a_checkpoint_of_adam_does_not_change_the_kind_of_decay(optimizer):
    optimizer = optimizer(make_params([3], "cpu"))
    optimizer.load_state_dict(fusedopt.Adam(make_params([3], "cpu")).state_dict())
    assert optimizer.param_groups[0].get("decoupled_weight_decay", True)


def test_a_checkpoint_that_switches_off_clipping_says_so():
    optimizer = fusedopt.AdamW(make_params([3], "cpu"), max_grad_norm=1.0)
    with pytest.warns(UserWarning, match="switches off max_grad_norm") as seen:
        optimizer.load_state_dict(fusedopt.AdamW(make_params([3], "cpu")).state_dict())
    assert __file__ in [warning.filename for warning in seen]


@pytest.mark.needs_torch(2, 1)
def test_a_users_own_keys_and_hooks_survive():
    optimizer = fusedopt.AdamW([{"params": make_params([3], "cpu"), "step": 70}])
    step_together(optimizer)
    optimizer.register_state_dict_post_hook(lambda _, checkpoint: {"wrapped": checkpoint})
    optimizer.load_state_dict(optimizer.state_dict()["wrapped"])
    assert optimizer.param_groups[0]["step"] == 70
    assert [int(entry["step"]) for entry in optimizer.state.values()] == [3]
