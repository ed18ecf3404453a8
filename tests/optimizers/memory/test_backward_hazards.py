"""What can go wrong around the step inside backward, and is caught or put right."""

import copy
import math
import threading

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import fusedopt
from optimizers.memory.models import LEAN, Model, made, train, twins
from reference import OPTIMIZERS
from runs import ones, pushed, snapshot, warnings_about

pytestmark = pytest.mark.needs_torch(2, 1)

GUARDED = {"step_in_backward": True, "max_grad_norm": math.inf}


def one_pass(optimizer, p):
    p.square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_infinite_limit_gives_the_norm_and_changes_nothing_else(device, kind):
    early, plain = twins(
        Model().to(device), kind, {"max_grad_norm": math.inf}, step_in_backward=True
    )
    train(*early), train(*plain)
    assert snapshot(early[1]) == snapshot(plain[1])
    torch.testing.assert_close(early[1].grad_norm, plain[1].grad_norm)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in OPTIMIZERS),
        (fusedopt.AdamW, {**LEAN, "state_device": "cpu"}),
        (fusedopt.LAMB, {**LEAN, "state_device": "cpu"}),
    ],
)
def test_it_leaves_alone_just_the_tensors_whose_gradients_are_not_finite(
    device, kind, options, bad
):
    model = Model().to(device, torch.bfloat16)
    optimizer = made(kind, model, **GUARDED, **options)
    train(model, optimizer, [0])
    spoilt = model.blocks[2][0].weight, model.blocks[0][2].bias
    for p in spoilt:
        p.register_hook(lambda grad: grad.index_fill(0, torch.tensor([7], device=device), bad))
    params = [p for group in optimizer.param_groups for p in group["params"]]
    before = snapshot(optimizer)
    train(model, optimizer, [1])
    for p, old, new in zip(params, before, snapshot(optimizer)):
        is_trained = bool(optimizer.state.get(p, {}).get("step"))
        assert (old != new) == (is_trained and not any(p is each for each in spoilt))
    assert not optimizer.grad_norm.isfinite()
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("text", ["inf", ".inf", "Infinity", "float('inf')"])
def test_optim_args_takes_infinity(text):
    from fusedopt.transformers._optim_args import parse

    assert parse(f"max_grad_norm={text}") == {"max_grad_norm": math.inf}


@pytest.mark.parametrize(
    "change",
    [
        lambda group: group.update(lr=0.5),
        lambda group: group["lr"].mul_(0.5),
        lambda group: group.update(betas=(group["betas"][0] / 2, 0.9)),
    ],
)
def test_an_option_that_is_set_after_backward_gets_one_warning(device, change):
    (p,) = params = ones(device=device)
    optimizer = fusedopt.AdamW(params, lr=torch.tensor(0.1, device=device), step_in_backward=True)
    with warnings_about("step_in_backward") as seen:
        change(optimizer.param_groups[0])
        one_pass(optimizer, p)
        assert not seen
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device=device)
        for _ in range(2):
            p.sum().backward()
            change(optimizer.param_groups[0])
            optimizer.step()
    assert len(seen) == 1


@pytest.mark.parametrize("newer_is_in_backward", [False, True])
@pytest.mark.parametrize(
    "stir",
    [
        lambda old: old.load_state_dict(old.state_dict()),
        lambda old: old.step(),
        lambda old: old.zero_grad(),
        lambda old: old.add_param_group({"params": ones()}),
    ],
)
def test_a_replaced_optimizer_never_takes_its_hooks_back(stir, newer_is_in_backward):
    (p,) = params = ones()
    old = fusedopt.AdamW(params, step_in_backward=True)
    new = fusedopt.AdamW(params, step_in_backward=newer_is_in_backward)
    with warnings_about("nothing"):
        stir(old)
    one_pass(new, p)
    assert (new.state[p]["step"], old.state.get(p)) == (1, None)


def test_nor_by_growing_into_the_newer_ones_parameters():
    (p,) = params = ones()
    old, new = fusedopt.AdamW(ones(), step_in_backward=True), fusedopt.AdamW(params)
    old.add_param_group({"params": params})
    one_pass(new, p)
    assert (new.state[p]["step"], old.state.get(p)) == (1, None)


@pytest.mark.parametrize("modes", [(True, True), (False, True), (True, False)])
def test_the_older_of_two_optimizers_on_one_trunk_warns(modes):
    (trunk,) = ones()
    older, newer = (fusedopt.AdamW([trunk, *ones()], step_in_backward=mode) for mode in modes)
    with warnings_about("optimizer") as seen:
        one_pass(newer, trunk)
        assert not seen
        for _ in range(2):
            older.step()
    assert len(seen) == 1


@pytest.mark.parametrize("zeroes_first", [False, True])
def test_parameters_that_are_swapped_in_are_followed_or_named(zeroes_first):
    optimizer = fusedopt.AdamW(ones(), step_in_backward=True)
    (p,) = optimizer.param_groups[0]["params"] = ones()
    with warnings_about("joined the groups later") as seen:
        if zeroes_first:
            optimizer.zero_grad()
        p.sum().backward()
        assert (p.grad is None) == zeroes_first
        optimizer.step()
    assert (len(seen), optimizer.state[p]["step"]) == (not zeroes_first, 1)


@pytest.mark.parametrize("failing", range(3))
def test_a_failure_between_reentrant_segments_lets_the_next_pass_start_afresh(device, failing):
    def loss(fails_after=None):
        x = torch.ones(4, device=device, requires_grad=True)
        for number, layer in enumerate(layers):
            x = checkpoint(layer, x, use_reentrant=True)
            if number == fails_after:
                x.register_hook(lambda _: 1 / 0)
        return x.sum()

    layers = torch.nn.ModuleList(torch.nn.Linear(4, 4, device=device) for _ in range(4))
    optimizer = fusedopt.AdamW(layers.parameters(), step_in_backward=True)
    failed = loss(failing)
    with pytest.raises(ZeroDivisionError):
        failed.backward()
    layers.zero_grad()
    loss().backward()
    optimizer.step()
    counts = [int(optimizer.state[layer.weight]["step"]) for layer in layers]
    assert counts[: failing + 1] == [1] * (failing + 1)
    assert counts[-1] == 2


def test_a_hook_that_calls_step_is_named(device):
    (p,) = params = ones(device=device)
    optimizer = fusedopt.AdamW(params, step_in_backward=True)
    p.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(RuntimeError, match=r"step\(\) was called inside a backward pass"):
        p.sum().backward()


def test_a_gradient_that_comes_back_after_its_update_is_not_applied_again():
    (p,) = params = ones()
    optimizer = fusedopt.AdamW(params, step_in_backward=True)
    p.sum().backward()
    with pytest.raises(RuntimeError, match="has a gradient again"):
        pushed(optimizer)
    assert optimizer.state[p]["step"] == 1


def test_weights_that_are_tied_later_are_refused_before_any_update():
    model = Model()
    optimizer = made(fusedopt.AdamW, model, step_in_backward=True)
    train(model, optimizer)
    model.blocks[0][0].weight.data = model.blocks[2][0].weight.data
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="shares memory"):
        train(model, optimizer)
    assert snapshot(optimizer) == before


@pytest.mark.needs_torch(2, 6)
@pytest.mark.parametrize("is_whole", [True, False])
def test_compiling_the_whole_model_is_named_and_compiling_each_block_is_not(is_whole):
    torch._dynamo.reset()
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(99, 99)) for _ in range(5)))
    optimizer = fusedopt.AdamW(model.parameters(), step_in_backward=True)

    def compiled(module):
        return torch.compile(lambda x: module(x), backend="aot_eager")

    x = torch.ones(99, requires_grad=True)
    with warnings_about("Compile each block") as seen:
        for module in [model] if is_whole else model:
            x = compiled(module)(x)
        x.sum().backward()
        optimizer.step()
    assert len(seen) == is_whole


@pytest.mark.needs_torch(2, 6)
def test_compiled_autograd_trains_as_the_plain_step_does():
    torch._dynamo.reset()
    model = torch.nn.Linear(4, 4)
    twin = copy.deepcopy(model)
    ours, plain = (
        fusedopt.AdamW(model.parameters(), step_in_backward=True),
        fusedopt.AdamW(twin.parameters()),
    )
    with torch._dynamo.config.patch(compiled_autograd=True), warnings_about("compiled") as seen:
        backward = torch.compile(lambda x: model(x).square().mean().backward(), backend="aot_eager")
        for x in torch.randn(3, 2, 4):
            backward(x), twin(x).square().mean().backward()
            for optimizer in ours, plain:
                optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(model.weight, twin.weight)
    assert len(seen) == 1


def test_optimizers_can_be_made_and_dropped_in_threads():
    failures, shared = [], ones()

    def churn():
        try:
            for _ in range(150):
                (p,) = params = ones(length=1)
                one_pass(fusedopt.AdamW(params, step_in_backward=True), p)
                fusedopt.AdamW(shared, step_in_backward=True)
                assert p < 1
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=churn) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


@pytest.mark.parametrize(
    "clip",
    [
        lambda params, limit: torch.nn.utils.clip_grad_norm_(iter(params), limit),
        lambda params, limit: torch.nn.utils.clip_grad_norm_(parameters=params[0], max_norm=limit),
        lambda params, limit: torch.nn.utils.clip_grad_value_(params, clip_value=limit),
        pytest.param(clip_grad_norm_, marks=pytest.mark.needs_torch(2, 6)),
    ],
)
def test_clipping_that_would_clip_nothing_is_refused(clip):
    (p,), (other,) = params, others = ones(), ones()
    optimizer = fusedopt.AdamW(params, step_in_backward=True)
    (p + other).sum().backward()
    with pytest.raises(RuntimeError, match=r'no gradients left to clip.*grad_device="cpu"'):
        clip(params, 1.0)
    assert torch.nn.utils.clip_grad_norm_(params, math.inf) == 0
    clip(others, 0.5)
    assert other.grad.max() <= 0.5
    replacement = fusedopt.AdamW(params)
    p.sum().backward()
    clip(params, 0.5)
    replacement.step()
    assert replacement.state[p]["step"] == optimizer.state[p]["step"] == 1
