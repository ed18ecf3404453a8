import copy
import inspect
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

import fusedopt
from reference import OPTIMIZERS, checked_step, run_checked
from runs import clones, give_grads, make_params, snapshot


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad"])
@pytest.mark.needs_torch(2, 0)
def test_subclass_with_all_of_torchs_arguments(name):
    ours, theirs = getattr(fusedopt, name), getattr(torch.optim, name)
    assert issubclass(ours, theirs)
    accepted = inspect.signature(ours).parameters
    for argument in inspect.signature(theirs).parameters.values():
        ours = accepted[argument.name]
        assert (ours.kind, ours.default) == (argument.kind, argument.default)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_closure_runs_with_autograd_and_its_loss_is_returned(device, optimizer):
    p = torch.ones(3, device=device, requires_grad=True)

    def closure():
        loss = p.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer([p]).step(closure) == 3
    assert (p < 1).all()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.OneCycleLR(o, max_lr=0.1, total_steps=9),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (step + 1)),
    ],
)
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_schedulers(device, schedule, tensor_lr):
    ours = make_params([100], device)
    theirs = clones(ours)
    lr = torch.tensor(0.1, device=device) if tensor_lr else 0.1
    optimizers = fusedopt.AdamW(ours, lr=lr), torch.optim.AdamW(theirs, lr=0.1)
    schedulers = [schedule(optimizer) for optimizer in optimizers]
    for _ in range(6):
        give_grads(ours, theirs)
        for stepper in (*optimizers, *schedulers):
            stepper.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB, fusedopt.Lion])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_tensor_lr_and_betas_equal_floats(device, optimizer, dtype):
    lr, beta1 = (torch.tensor(x, device=device, dtype=dtype) for x in (0.1, [0.8]))
    beta2 = torch.tensor(0.9, dtype=dtype)
    first = make_params([100], device) + make_params([100], "cpu")
    second = clones(first)
    tensors = optimizer(first, lr=lr, betas=(beta1, beta2))
    floats = optimizer(second, betas=(beta1.item(), beta2.item()))
    for _ in range(3):
        floats.param_groups[0]["lr"] = lr.mul_(0.5).item()
        give_grads(first, second)
        tensors.step()
        floats.step()
    assert snapshot(tensors) == snapshot(floats)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_copies_keep_every_option(device, optimizer, duplicate):
    options = {"max_grad_norm": 0.5, "stochastic_rounding": True, "seed": 3, "amp_scaling": True}
    original = optimizer(make_params([500], device, torch.bfloat16), **options)
    run_checked(original)
    twin = duplicate(original)
    assert type(twin) is optimizer
    assert twin._step_supports_amp_scaling
    give_grads(*(each.param_groups[0]["params"] for each in (original, twin)))
    original.step()
    twin.step()
    assert snapshot(twin) == snapshot(original)
    twin.add_param_group({"params": make_params([1], device)})
    assert options.items() <= twin.param_groups[1].items()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.needs_torch(2, 1)
def test_hooks_run_once_each(optimizer):
    optimizer = optimizer(make_params([3], "cpu"))
    calls = []
    names = [
        f"{on}_{at}" for on in ("step", "state_dict", "load_state_dict") for at in ("pre", "post")
    ]
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    run_checked(optimizer, steps=1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == names


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_and_a_group_added_later(device, set_to_none):
    first, second = make_params([5, 5], device)
    optimizer = fusedopt.AdamW([first])
    run_checked(optimizer)
    optimizer.add_param_group({"params": second, "lr": 0.5, "amsgrad": True})
    run_checked(optimizer)
    optimizer.zero_grad(set_to_none=set_to_none)
    assert first.grad is None if set_to_none else not first.grad.any()
    checked_step(optimizer)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_backward_through_a_graph_from_before_the_step_raises(device, optimizer):
    (p,) = make_params([5], device)
    loss = p.square().sum()
    give_grads([p])
    optimizer([p]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.needs_torch(2, 0)
def test_under_inference_mode_and_a_default_device(device):
    with torch.inference_mode():
        run_checked(fusedopt.AdamW([torch.randn(5, device=device)]))
    optimizer = fusedopt.LAMB(make_params([5], device))

    def step():
        with torch.device("meta"):
            optimizer.step()

    give_grads(optimizer.param_groups[0]["params"])
    checked_step(optimizer, step=step)


@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB, fusedopt.apex.FusedAdam])
@pytest.mark.needs_torch(2, 1)
def test_step_inside_a_compiled_function(device, optimizer):
    def train(p, stepper):
        p.sin().sum().backward()
        stepper.step()
        stepper.zero_grad()
        return p * 2

    eager = make_params([100], device)
    traced = clones(eager)
    steppers = optimizer(eager, lr=0.1), optimizer(traced, lr=0.1)
    torch.compiler.reset()
    compiled = torch.compile(train, backend="aot_eager")
    for _ in range(3):
        assert torch.equal(train(*eager, steppers[0]), compiled(*traced, steppers[1]))
    assert snapshot(steppers[0]) == snapshot(steppers[1])


def test_capturable_lamb_after_inference_mode_and_with_a_users_own_grad_norm(device):
    optimizer = fusedopt.LAMB(make_params([5], device), capturable=True)
    with torch.inference_mode():
        run_checked(optimizer, steps=1)
    optimizer.grad_norm = 3.0
    assert optimizer.grad_norm == 3.0
    run_checked(optimizer, steps=1)


def test_the_profiler_sees_the_step():
    optimizer = fusedopt.AdamW(make_params([5], "cpu"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in trace.events()]
