"""After a refusal or an interrupt, the next step is that of a clean run."""

import itertools
import sys

import pytest
import torch

import fusedopt
from fusedopt._compat import STORAGE_METHOD
from fusedopt._engine import Update
from fusedopt.apex import FusedAdam, FusedLAMB
from reference import OPTIMIZERS, checked_step
from runs import clones, give_grads, make_params, snapshot


def fail(*_):
    raise KeyboardInterrupt


def with_a_bad_option(optimizer):
    group = optimizer.param_groups[0]
    rate, group["lr"] = group["lr"], float("nan")
    return lambda: group.update(lr=rate)


def with_a_bad_parameter(optimizer):
    bad = torch.ones(1, device=optimizer.param_groups[0]["params"][0].device).expand(3)
    bad.grad = torch.ones_like(bad)
    optimizer.add_param_group({"params": [bad]})
    return optimizer.param_groups.pop


def with_a_failing_hook(optimizer):
    return optimizer.register_step_pre_hook(fail).remove


@pytest.mark.needs_torch(2, 3)
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("spoil", [with_a_bad_option, with_a_bad_parameter, with_a_failing_hook])
def test_a_step_that_fails_under_a_scaler_leaves_no_scale_behind(device, kind, spoil):
    first = make_params([5], device)
    second = clones(first)
    control, optimizer = kind(first), kind(second, amp_scaling=True)
    scaler = torch.amp.GradScaler(device)
    first[0].square().sum().backward()
    scaler.scale(second[0].square().sum()).backward()
    repair = spoil(optimizer)
    with pytest.raises((ValueError, RuntimeError, KeyboardInterrupt)):
        scaler.step(optimizer)
    repair()
    scaler.step(optimizer)
    control.step()
    assert snapshot(optimizer) == snapshot(control)


def interrupted_at(moment, function):
    """Ctrl-C at the nth call or return in the package. Returns whether there were that many."""
    moments = itertools.count()

    def watch(frame, event, _):
        if frame.f_globals["__name__"].startswith("fusedopt.") and next(moments) == moment:
            fail()

    sys.setprofile(watch)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # In generators.
def test_an_interrupt_at_any_moment_leaves_the_step_whole_or_untaken(device):
    weights = make_params([5, 3], device, torch.bfloat16)

    def one_with_state_and_one_without():
        params = clones(weights)
        optimizer = fusedopt.LAMB(params, lr=0.5, master_weights=True)
        params[0].grad = weights[0].detach()
        optimizer.step()
        params[1].grad = weights[1].detach()
        return optimizer

    control = one_with_state_and_one_without()
    clean = [control.step() or snapshot(control) for _ in range(2)]
    steps_taken = set()
    for moment in itertools.count():
        optimizer = one_with_state_and_one_without()
        if not interrupted_at(moment, optimizer.step) and 1 in steps_taken:
            break
        optimizer.step()
        steps_taken.add(clean.index(snapshot(optimizer)))
    assert steps_taken == {0, 1}


@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB])
def test_apexs_count_advances_with_a_step_that_is_interrupted_in_its_kernels(kind, monkeypatch):
    params = make_params([5], "cpu")
    optimizer, run = kind(params), Update.run
    give_grads(params)
    monkeypatch.setattr(Update, "run", lambda *args, **kwargs: fail(run(*args, **kwargs)))
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert optimizer.param_groups[0]["step"] == 1
    assert optimizer.state[params[0]]["exp_avg"].all()


def tensor_in(role, optimizer, p):
    return p if role == "param" else p.grad if role == "grad" else optimizer.state[p][role]


@pytest.mark.parametrize("role", ["grad", "exp_avg", "step"])
def test_the_negative_bit_is_resolved(device, role):
    (p,) = make_params([(4, 3)], device)
    optimizer = fusedopt.AdamW([p])
    give_grads([p])
    optimizer.step()
    tensor = tensor_in(role, optimizer, p)
    tensor.data = torch._neg_view(-tensor)
    checked_step(optimizer)


@pytest.mark.parametrize("role", ["param", "grad", "exp_avg", "exp_avg_sq", "step"])
@pytest.mark.parametrize("also", ["nothing", "negated", "to be converted", "to be loaded"])
def test_shrunk_storage_is_refused_before_anything_copies_it(device, role, also):
    (p,) = make_params([2**20], device)
    optimizer = fusedopt.AdamW([p])
    give_grads([p])
    optimizer.step()
    tensor = tensor_in(role, optimizer, p)
    if also == "negated":
        tensor.data = torch._neg_view(tensor.detach())
    elif also == "to be converted":
        optimizer.param_groups[0]["state_dtype"] = torch.float64
    checkpoint = {**optimizer.state_dict(), "state": {0: optimizer.state[p]}}
    getattr(tensor, STORAGE_METHOD)().resize_(2)
    cause = "negated" if (role, also) == ("param", "negated") else "has no memory"
    loads = also == "to be loaded" and role not in ("param", "grad")
    with pytest.raises(ValueError if loads else RuntimeError, match=cause):
        optimizer.load_state_dict(checkpoint) if loads else optimizer.step()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("capturable", [False, True])
def test_an_interrupt_never_parts_apexs_count_from_its_weights(device, capturable):
    for moment in itertools.count():
        (p,) = params = [torch.ones(3, device=device)]
        optimizer = fusedopt.apex.FusedAdam(params, capturable=capturable)
        p.grad = torch.ones_like(p)
        optimizer.step()
        before = p.clone()
        was_interrupted = interrupted_at(moment, optimizer.step)
        assert int(optimizer.param_groups[0]["step"]) == 1 + (not torch.equal(p, before))
        if not was_interrupted:
            break
