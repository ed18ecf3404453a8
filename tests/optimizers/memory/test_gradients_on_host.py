"""grad_device="cpu". On the CPU a stand-in for the link runs the same plan and bookkeeping."""

import copy
import gc
import math
from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import fusedopt
from fusedopt import _host
from fusedopt._base.backward.parking import lane, parker
from optimizers.memory import late_link
from optimizers.memory.models import LEAN, Model, made, train, twins
from reference import OPTIMIZERS
from runs import snapshot

pytestmark = pytest.mark.needs_torch(2, 1)

LARGEST = 48 * 300 * 4


@pytest.fixture
def link(device, monkeypatch):
    monkeypatch.setattr(lane, "AHEAD_BYTES", 70_000)
    monkeypatch.setattr(lane, "LEAVING_BYTES", 70_000)
    if device == "cpu":
        monkeypatch.setattr(parker, "Link", late_link.with_fresh_counts())
    return parker.Link


@pytest.fixture
def pair(device, link):
    return twins(Model().to(device), grad_device="cpu")


def is_parked(optimizer, param):
    return optimizer._follower._parker._garage.parked(param) is not None


def backward(model, seed):
    """On a GPU the copies get as far ahead, or behind, as they may."""
    loss = model(seed)
    if loss.is_cuda:
        model.blocks[seed % 3][0].bias.register_hook(lambda _: torch.cuda._sleep(2_000_000))
    loss.backward()


def accumulate(model, optimizer, steps=2, passes=3, before_step=lambda model: None, **zeroing):
    for step in range(steps):
        optimizer.zero_grad(**zeroing)
        for number in range(passes):
            with nullcontext() if number == passes - 1 else optimizer.accumulating():
                backward(model, 10 * step + number)
        before_step(model)
        optimizer.step()


def assert_same_grads(pair):
    ours, theirs = ([p.grad for p in model.parameters()] for model, _ in pair)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_same_run(pair, **options):
    for each in pair:
        accumulate(*each, **options)
    assert snapshot(pair[0][1]) == snapshot(pair[1][1])


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        *((kind, torch.float32, {}) for kind in OPTIMIZERS),
        (fusedopt.AdamW, torch.float16, {"master_weights": True}),
        (fusedopt.AdamW, torch.bfloat16, {**LEAN, "state_device": "cpu"}),
        (fusedopt.LAMB, torch.bfloat16, LEAN),
    ],
)
def test_accumulating_and_clipping_give_the_bits_of_a_run_without_it(
    device, link, kind, dtype, options, reentrant
):
    model = Model(reentrant).to(device, dtype)
    pair = twins(model, kind, {**options, "max_grad_norm": 0.1}, grad_device="cpu")
    assert_same_run(pair)
    assert all(is_parked(pair[0][1], p) for p in model.parameters() if p.grad is not None)
    assert (model.unused.weight.grad, model.frozen.weight.grad) == (None, None)


def test_it_changes_nothing_for_parameters_on_the_cpu():
    assert_same_run(pair := twins(model := Model(), grad_device="cpu"))
    assert not is_parked(pair[0][1], model.first.weight)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: clip_grad_norm_(model.parameters(), 0.01),
        lambda model: model.first.weight.grad.data.mul_(1000),
        lambda model: setattr(model.first.weight, "grad", torch.ones_like(model.first.weight)),
    ],
)
def test_the_step_sees_what_the_user_has_made_of_the_gradients(device, link, change, set_to_none):
    pair = twins(Model().to(device), shared={"max_grad_norm": 0.1}, grad_device="cpu")
    assert_same_run(pair, before_step=change, set_to_none=set_to_none)
    assert torch.equal(pair[0][1].grad_norm, pair[1][1].grad_norm)


def test_and_so_does_the_next_pass(pair):
    for model, _ in pair:
        backward(model, 0)
        model.blocks[1][0].weight.grad.data.mul_(3)
        model.blocks[1][2].weight.grad = torch.ones_like(model.blocks[1][2].weight)
        model.blocks[0][2].weight.grad = None
        backward(model, 1)
    assert_same_grads(pair)


@pytest.mark.needs_torch(2, 3)
@pytest.mark.parametrize("amp_scaling", [False, True])
def test_a_grad_scaler_unscales_and_skips(device, link, amp_scaling):
    pair = twins(Model().to(device), shared={"amp_scaling": amp_scaling}, grad_device="cpu")
    for model, optimizer in pair:
        scaler = torch.amp.GradScaler(device, init_scale=256)
        for factor in 1.0, math.inf, 1.0:
            optimizer.zero_grad()
            for seed in range(2):
                scaler.scale(model(seed) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (scaler.get_scale(), optimizer.state[model.first.weight]["step"]) == (128, 2)
    assert snapshot(pair[0][1]) == snapshot(pair[1][1])


@pytest.mark.parametrize("state_device", [None, "cpu"])
@pytest.mark.parametrize("passes", [1, 3])
def test_with_the_step_inside_backward_all_but_the_last_pass_park(
    device, link, passes, state_device
):
    options = {"grad_device": "cpu", "step_in_backward": True, "state_device": state_device}
    (model, optimizer), _ = pair = twins(Model().to(device), **options)
    assert_same_run(pair, passes=passes)
    assert all(p.grad is None for p in model.parameters())
    with optimizer.accumulating():
        backward(model, 0)
    assert is_parked(optimizer, model.first.weight)


def test_a_sum_stays_one_tensor_and_a_kept_one_never_changes(pair):
    model, optimizer = pair[0]
    kept = []
    for step in range(4):
        backward(model, step)
        grad = model.first.weight.grad
        backward(model, step + 1)
        assert model.first.weight.grad is grad
        kept.append((grad[1:], grad[1:].clone()))
        optimizer.step(), optimizer.zero_grad()
    backward(model, 9)
    assert all(torch.equal(*each) for each in kept)


def test_a_view_outlives_its_optimizer(device, link):
    (model, optimizer), plain = twins(Model().to(device), grad_device="cpu")
    backward(model, 0), backward(plain[0], 0)
    del optimizer
    gc.collect()
    assert not model.first.weight._backward_hooks
    backward(model, 1), backward(plain[0], 1)
    assert_same_grads([(model, None), plain])


@pytest.mark.parametrize(
    "detour",
    [
        lambda model: torch.autograd.grad(model(5), [model.blocks[1][0].weight]),
        lambda model: torch.autograd.grad(model(5), list(model.blocks.parameters())),
        lambda model: model(5).backward(inputs=[model.blocks[1][0].weight]),
        lambda model: model.unused.weight.sum().backward(),
        lambda model: model.blocks[0](model.first.bias).sum().backward(),
    ],
)
def test_a_pass_that_reaches_or_accumulates_less_loses_no_sum(pair, detour):
    for model, _ in pair:
        backward(model, 0), backward(model, 1), detour(model)
    assert_same_grads(pair)
    assert is_parked(pair[0][1], pair[0][0].blocks[1][0].weight)
    for model, _ in pair:
        backward(model, 2)
    assert_same_grads(pair)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradient_with_a_graph_keeps_it(pair):
    for model, _ in pair:
        backward(model, 0)
        model(1).backward(create_graph=True)
        assert model.first.weight.grad.requires_grad
    assert_same_grads(pair)


@pytest.mark.parametrize("then", ["nothing", "zero_grad", "halve"])
def test_a_failed_pass_leaves_what_it_leaves_without_it(pair, then):
    for model, optimizer in pair:
        backward(model, 0), backward(model, 1)
        with (
            model.blocks[1][0].weight.register_hook(lambda _: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            model(2).backward()
        if then == "zero_grad":
            model.zero_grad()
        for p in model.blocks.parameters() if then == "halve" else ():
            p.grad.data.mul_(0.5)
        backward(model, 3)
        optimizer.step()
    assert_same_grads(pair)
    assert snapshot(pair[0][1]) == snapshot(pair[1][1])


@pytest.mark.parametrize("is_registered_first", [True, False])
def test_a_users_hooks_see_and_change_the_whole_sum(device, link, is_registered_first):
    runs = []
    for options in {"grad_device": "cpu"}, {}:
        torch.manual_seed(0)
        model = Model().to(device)
        late, early = model.blocks[2][0].weight, model.blocks[1][2].weight

        def hook(param, early=early):
            param.grad.mul_(0.5)
            if early.grad is not None:
                early.grad.mul_(2)  # It may have been fetched ahead by now.

        optimizer = None if is_registered_first else made(fusedopt.AdamW, model, **options)
        late.register_post_accumulate_grad_hook(hook)
        runs.append((model, optimizer or made(fusedopt.AdamW, model, **options)))
    assert_same_run(runs)


@pytest.mark.parametrize("source", ["another tensor", "the end of the pass"])
def test_a_write_to_a_gradient_that_is_on_its_way_is_kept(device, link, monkeypatch, source):
    if device == "cpu":
        monkeypatch.setattr(parker, "Link", late_link.with_fresh_counts(reads_early=True))
    pair = twins(Model().to(device), grad_device="cpu")
    for model, _ in pair:

        def halve(model=model):
            for p in model.blocks.parameters():
                if p.grad is not None:
                    p.grad.mul_(0.5)

        def at_the_end(_, halve=halve):
            torch.autograd.Variable._execution_engine.queue_callback(halve)

        if source == "another tensor":
            model.blocks[1][0].weight.register_hook(lambda _, halve=halve: halve())
        else:
            model.last.bias.register_hook(at_the_end)
    assert_same_run(pair)


def test_gradients_that_the_user_keeps_in_one_buffer_stay_there(pair):
    model, _ = pair[0]
    flat = torch.zeros(2, 48, device=model.first.bias.device)
    model.first.bias.grad, model.last.bias.grad = flat
    backward(model, 0), backward(model, 1)
    assert torch.equal(flat, torch.stack([model.first.bias.grad, model.last.bias.grad]))


def test_a_newer_optimizer_takes_over_and_the_older_says_so(pair):
    model, older = pair[0]
    newer = made(fusedopt.AdamW, model)
    train(model, newer)
    assert not is_parked(older, model.first.weight)
    with pytest.warns(UserWarning, match="grad_device.* no longer applies"):
        train(model, older)


@pytest.mark.gpu
def test_host_memory_outlives_a_step_that_is_still_reading_it():
    (model, optimizer), plain = twins(Model().cuda(), grad_device="cpu")
    train(model, optimizer), train(*plain, range(4))
    optimizer.zero_grad()
    model(3).backward()
    torch.cuda._sleep(500_000_000)
    optimizer.step(), optimizer.zero_grad()
    del optimizer
    gc.collect()
    assert all(map(torch.equal, model.parameters(), plain[0].parameters()))


def test_channels_last_sparse_and_shared_between_segments(device, link):
    class Odd(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(9, 4, sparse=True)
            self.conv = torch.nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)

        def forward(self, seed):
            x = self.table(torch.arange(4, device=device) + seed % 5).view(1, 4, 2, 2)
            for _ in range(3):
                x = torch.utils.checkpoint.checkpoint(self.conv, x, use_reentrant=True)
            return x.square().sum()

    model = Odd().to(device)
    twin = copy.deepcopy(model)
    optimizers = (
        fusedopt.Adagrad(model.parameters(), grad_device="cpu"),
        fusedopt.Adagrad(twin.parameters()),
    )
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for each, optimizer in zip((model, twin), optimizers):
            for seed in range(3):
                each(seed).backward()
            optimizer.step()
    assert snapshot(optimizers[0]) == snapshot(optimizers[1])
    assert is_parked(optimizers[0], model.conv.weight)
    assert model.conv.weight.grad.stride() == model.conv.weight.stride()


def test_too_little_host_memory_is_named_before_anything_has_changed(pair, monkeypatch):
    model, optimizer = pair[0]
    before = snapshot(optimizer)
    with monkeypatch.context() as patch:
        patch.setattr(_host, "available_bytes", lambda: 3 * LARGEST)
        with pytest.raises(RuntimeError, match=r'grad_device="cpu" needs .* GB of host memory'):
            train(model, optimizer)
    assert snapshot(optimizer) == before
    assert all(p.grad is None for p in model.parameters())
    assert_same_run(pair)


def test_a_checkpoint_does_not_change_the_mode(pair):
    (_, parking), (_, plain) = pair
    saved = parking.state_dict()
    parking.load_state_dict(plain.state_dict()), plain.load_state_dict(saved)
    assert [each.param_groups[0].get("grad_device") for each in (parking, plain)] == ["cpu", None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad_device": "nvme"}, 'must be "cpu"'),
        ({"grad_device": "cpu", "capturable": True}, "graph"),
    ],
)
def test_what_cannot_be_served_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        made(fusedopt.AdamW, Model(), **options)


@pytest.mark.parametrize("device", ["cpu"])
def test_each_gradient_travels_once_each_way_within_the_budgets(pair, link):
    model, optimizer = pair[0]
    trained = sum(p.requires_grad for p in model.parameters()) - 2
    accumulate(model, optimizer, steps=3, passes=4)
    assert link.copies == {"send": 3 * 4 * trained, "fetch": 3 * 3 * trained}
    assert link.allocations == trained
    assert LARGEST < link.most["send"] <= lane.LEAVING_BYTES
    assert lane.AHEAD_BYTES <= link.most["fetch"] < lane.AHEAD_BYTES + LARGEST


@pytest.mark.gpu
def test_few_gradients_are_on_the_gpu_at_once_even_from_a_side_stream(monkeypatch):
    monkeypatch.setattr(lane, "AHEAD_BYTES", 4 << 20)
    monkeypatch.setattr(lane, "LEAVING_BYTES", 8 << 20)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(20))).cuda()
    twin, x = copy.deepcopy(model), torch.ones(1024, device="cuda")
    optimizer = fusedopt.AdamW(model.parameters(), grad_device="cpu")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            twin(x).sum().backward()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            model(x).sum().backward()
        assert torch.cuda.max_memory_allocated() - before < 6 * (4 << 20)
        assert torch.cuda.memory_allocated() == before
        assert_same_grads([(model, optimizer), (twin, None)])
