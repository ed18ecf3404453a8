import copy
import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedopt
from optimizers.memory.models import LEAN, Model, made, train, twins
from reference import OPTIMIZERS
from runs import snapshot

pytestmark = pytest.mark.needs_torch(2, 1)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        *((kind, torch.float32, {}) for kind in OPTIMIZERS),
        (fusedopt.AdamW, torch.bfloat16, {"stochastic_rounding": True}),
        (fusedopt.AdamW, torch.bfloat16, LEAN),
        (fusedopt.LAMB, torch.bfloat16, LEAN),
    ],
)
def test_it_equals_the_plain_step_bit_for_bit(device, kind, dtype, options, reentrant):
    early, plain = twins(Model(reentrant).to(device, dtype), kind, options, step_in_backward=True)
    for model, optimizer in (early, plain):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            model.frozen.requires_grad_(step >= 2)
            train(model, optimizer, [step])
            schedule.step()
    assert snapshot(early[1]) == snapshot(plain[1])
    if kind is fusedopt.LAMB:
        assert torch.equal(early[1].trust_ratios(), plain[1].trust_ratios())


def test_gradients_are_freed_and_applied_while_backward_runs(device):
    model = Model().to(device)
    optimizer = made(fusedopt.AdamW, model, step_in_backward=True)
    late = model.blocks[2][2].weight
    before, seen = late.clone(), []
    model.blocks[0][0].weight.register_hook(
        lambda _: seen.append((late.grad, torch.equal(late, before)))
    )
    hooks = []
    optimizer.register_step_post_hook(lambda *_: hooks.append("step"))
    model(0).backward()
    assert seen == [(None, False)]
    assert all(p.grad is None for p in model.parameters())
    after = snapshot(optimizer)
    optimizer.step()
    assert (snapshot(optimizer), hooks) == (after, ["step"])


def test_accumulation_with_a_parameter_that_only_an_early_pass_reaches(device):
    early, plain = twins(Model().to(device), step_in_backward=True)
    for model, optimizer in (early, plain):
        for step in range(2):
            optimizer.zero_grad()
            with optimizer.accumulating():
                (model(step) + model.unused.weight.sum()).backward()
                model(step + 10).backward()
            model(step + 20).backward()
            optimizer.step()
    assert snapshot(early[1]) == snapshot(plain[1])


@pytest.mark.parametrize(
    "second", [lambda model: model(1), lambda model: model.unused.weight.sum()]
)
def test_a_second_backward_pass_raises_before_it_writes(device, second):
    early, plain = twins(Model().to(device), step_in_backward=True)
    model, optimizer = early
    model(0).backward()
    with pytest.raises(RuntimeError, match=r"second backward pass .*accumulating"):
        second(model).backward()
    optimizer.zero_grad()
    optimizer.step()
    train(*early, [1])
    train(*plain, [0, 1])
    assert snapshot(optimizer) == snapshot(plain[1])


@pytest.mark.parametrize("calls_step", [False, True])
def test_the_step_after_a_failed_backward_pass_is_sound(device, calls_step):
    def fail(_):
        raise MemoryError

    model = Model().to(device)
    optimizer = made(fusedopt.AdamW, model, step_in_backward=True)
    train(model, optimizer, [0])
    with model.blocks[1][0].weight.register_hook(fail), pytest.raises(MemoryError):
        model(1).backward()
    model.zero_grad()
    if calls_step:
        optimizer.step()
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {1, 2}

    twin = copy.deepcopy(model)
    plain = made(fusedopt.AdamW, twin)
    plain.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [2, 3])
    train(twin, plain, [2, 3])
    assert snapshot(optimizer) == snapshot(plain)


def test_a_closure_groups_in_both_modes_and_a_copy(device):
    early, plain = twins(Model().to(device), step_in_backward=True)
    early[1].param_groups[1]["step_in_backward"] = False
    early = copy.deepcopy(early)
    for model, optimizer in (early, plain):
        optimizer.step(lambda model=model: model(0).backward())
    assert snapshot(early[1]) == snapshot(plain[1])
    assert [group["params"][0].grad is None for group in early[1].param_groups] == [True, False]


def test_dropping_the_optimizer_removes_its_hooks():
    model = Model()
    train(model, made(fusedopt.AdamW, model, step_in_backward=True))
    gc.collect()
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    model(0).backward()
    assert model.first.weight.grad is not None


def test_the_newest_optimizer_takes_over():
    model = Model()
    old, new = (made(fusedopt.AdamW, model, step_in_backward=True) for _ in range(2))
    old.step()
    train(model, new)
    assert new.state
    assert not old.state
    plain = made(fusedopt.AdamW, model)
    train(model, plain)
    assert plain.state


def test_parameters_that_cannot_learn_or_do_not_exist_yet():
    model = torch.nn.LazyLinear(3)
    model.codes = torch.nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
    optimizer = fusedopt.AdamW(model.parameters(), step_in_backward=True)
    for is_hooked in (False, True):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        assert (model.weight.grad is None) == is_hooked
        optimizer.step()
    assert optimizer.state[model.weight]["step"] == 2


@pytest.mark.needs_torch(2, 4)
def test_the_hooks_come_back_after_tensors_are_swapped():
    model = Model()
    optimizer = made(fusedopt.AdamW, model, step_in_backward=True)
    weight = model.blocks[0][0].weight
    torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.detach().clone()))
    train(model, optimizer, [0])
    optimizer.zero_grad()
    model(1).backward()
    assert weight.grad is None


def test_reentrant_passes_are_one_pass():
    def through(*layers):
        x = torch.ones(4, requires_grad=True)
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=True)
        return x.sum()

    first, second = model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(2)))
    optimizer = fusedopt.AdamW(model.parameters(), step_in_backward=True)
    through(first).backward()
    with pytest.raises(RuntimeError, match="has updated nothing"):
        through(first, second).backward()
    assert second.weight not in optimizer.state
    optimizer.step()
    with pytest.raises(RuntimeError, match="reached earlier have been updated"):
        through(first, second, first).backward()
    model.zero_grad()
    through(first, second).backward()
    assert optimizer.state[first.weight]["step"] == 3


def test_a_checkpoint_rolls_a_pass_back():
    model = Model()
    optimizer = made(fusedopt.AdamW, model, step_in_backward=True)
    saved = copy.deepcopy(optimizer.state_dict())
    model(0).backward()
    optimizer.load_state_dict(saved)
    train(model, optimizer, [1])
    assert optimizer.state[model.first.weight]["step"] == 1


@pytest.mark.parametrize("saved", [True, False])
def test_a_checkpoint_does_not_change_the_mode(saved):
    source = made(fusedopt.AdamW, Model(), step_in_backward=saved)
    target = made(fusedopt.AdamW, model := Model(), step_in_backward=not saved)
    target.load_state_dict(source.state_dict())
    model(0).backward()
    assert (model.first.weight.grad is not None) == saved


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_grad_norm": 1.0}, "cannot clip .* max_grad_norm=None"),
        ({"amp_scaling": True}, "GradScaler.* bf16"),
        ({"capturable": True}, "CUDA graph"),
    ],
)
def test_options_that_need_all_gradients_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        made(fusedopt.AdamW, Model(), step_in_backward=True, **options)


def test_clipping_that_a_checkpoint_brings_is_refused():
    optimizer = made(fusedopt.AdamW, Model(), step_in_backward=True)
    with pytest.raises(ValueError, match="cannot clip"):
        optimizer.load_state_dict(made(fusedopt.AdamW, Model(), max_grad_norm=1.0).state_dict())
    assert optimizer.param_groups[0]["max_grad_norm"] is None


@pytest.mark.needs_torch(2, 3)
def test_a_grad_scaler_is_refused_at_its_first_step(device):
    model = Model().to(device)
    optimizer = made(fusedopt.AdamW, model, step_in_backward=True)
    scaler = torch.amp.GradScaler(device)
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="cannot serve a GradScaler"):
        scaler.step(optimizer)
    before = snapshot(optimizer)
    train(model, optimizer)
    assert snapshot(optimizer) != before


@pytest.mark.needs_torch(2, 3)
def test_another_models_scaler_is_no_obstacle():
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    model = torch.nn.Linear(4, 4)
    optimizer = fusedopt.AdamW(model.parameters(), step_in_backward=True)
    model(2 * model(torch.ones(1, 4))).sum().backward()
    assert optimizer.state


@pytest.mark.gpu
def test_few_gradients_exist_at_once():
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(20))).cuda()
    optimizer = fusedopt.AdamW(model.parameters(), step_in_backward=True)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        model(torch.ones(1024, device="cuda")).sum().backward()
        optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 3 * 4 * 1024**2
