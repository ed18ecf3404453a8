"""ema_decay: the moving average of the weights."""

import copy

import pytest
import torch
from torch.optim import swa_utils

import fusedopt
from reference import OPTIMIZERS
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

LEAN = {"master_weights": True, "master_bits": 24, "state_dtype": "int8"}
FORMATS = [
    (torch.float32, {}),
    (torch.float64, {}),
    (torch.complex64, {}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"master_weights": True}),
    (torch.bfloat16, LEAN),
    (torch.bfloat16, {**LEAN, "state_device": "cpu"}),
    (torch.float32, {"state_device": "cpu"}),
    (torch.float16, {"master_weights": True}),
]


def averages_of(optimizer):
    return [optimizer.state[p]["ema"].to(p.device) for p in params_of(optimizer)]


@pytest.mark.parametrize("kind", [*OPTIMIZERS[1:], fusedopt.SGD])
@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
def test_it_follows_the_master_weights_and_changes_nothing_else(device, kind, dtype, options):
    params, twins = [], []
    for p in make_params([*SHAPES, 0, (5, 9), (6, 300), 5001], device, dtype):
        for each in params, twins:
            views = {
                (5, 9): lambda t: t.t(),
                (6, 300): lambda t: t[:, ::2],
                (5001,): lambda t: t[1:],
            }
            each.append(views.get(p.shape, lambda t: t)(p.detach().clone()))
    optimizer, plain = kind(params, 0.1, ema_decay=0.9, **options), kind(twins, 0.1, **options)
    expected = optimizer.master_params()
    for decay in 0.9, 0.25, 1.0, 0.999:
        optimizer.param_groups[0]["ema_decay"] = decay
        step_together(optimizer, plain, steps=1)
        expected = [a + (1 - decay) * (p - a) for a, p in zip(expected, optimizer.master_params())]
        torch.testing.assert_close(averages_of(optimizer), expected, rtol=1e-6, atol=1e-6)
    without = [{k: v for k, v in entry.items() if k != "ema"} for entry in snapshot(optimizer)]
    assert without == snapshot(plain)


@pytest.mark.needs_torch(2, 1)
@pytest.mark.parametrize(
    "options", [{}, {"step_in_backward": True}, {"grad_device": "cpu"}], ids=str
)
def test_it_equals_torchs_also_for_layers_that_some_steps_do_not_reach(device, options):
    model = torch.nn.ModuleList(torch.nn.Linear(8, 8, device=device) for _ in range(3))
    optimizer = fusedopt.AdamW(model.parameters(), 0.1, ema_decay=0.8, **options)
    theirs = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    theirs.update_parameters(model)
    for used in [0, 1], [0], [0, 2], [], [1], [0]:
        optimizer.zero_grad()
        if used:
            sum(model[i](torch.randn(4, 8, device=device)).square().sum() for i in used).backward()
        optimizer.step()
        theirs.update_parameters(model)
    torch.testing.assert_close(averages_of(optimizer), [p.detach() for p in theirs.parameters()])


def test_the_average_of_bf16_weights_moves(device):
    (p,) = params = ones(torch.bfloat16, device=device)
    optimizer = pushed(fusedopt.SGD(params, 2**-7, ema_decay=0.999))
    pushed(optimizer, 0.0, steps=99)
    moved = (1 - optimizer.state[p]["ema"]) * 2**7
    torch.testing.assert_close(moved, torch.full_like(moved, 1 - 0.999**100), rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.LAMB])
@pytest.mark.parametrize("by_scaler", [False, True])
def test_a_skipped_step_leaves_every_average_alone(device, kind, by_scaler):
    params = make_params([5, 5000], device)
    limit = None if by_scaler else 1.0
    step_together(optimizer := kind(params, 0.1, ema_decay=0.5, max_grad_norm=limit))
    before, params[0].grad = snapshot(optimizer), None
    if by_scaler:
        optimizer.found_inf = torch.ones((), device=device)
    else:
        params[1].grad[3] = torch.inf
    optimizer.step()
    assert snapshot(optimizer) == before


def test_groups_have_their_own_decay_or_none(device):
    params = [ones(device=device)[0] for _ in range(3)]
    groups = [{"params": [p], "ema_decay": d} for p, d in zip(params, (0.0, None, 0.75))]
    optimizer = pushed(fusedopt.SGD(groups, 1.0))
    assert [float(e["ema"][0]) if "ema" in e else None for e in optimizer.state.values()] == [
        0,
        None,
        0.75,
    ]


def test_an_infinite_weight_has_an_infinite_average(device):
    p = torch.tensor([1, -torch.inf], device=device)
    optimizer = pushed(fusedopt.AdamW([p], ema_decay=0.9), steps=2)
    p.grad = None
    optimizer.step()
    assert optimizer.state[p]["ema"][1] == -torch.inf


@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.LAMB, fusedopt.Muon])
@pytest.mark.parametrize(("dtype", "options"), FORMATS[:2] + FORMATS[3:], ids=str)
def test_without_a_gradient_only_the_average_moves(device, kind, dtype, options):
    _, idle = params = make_params([(5, 9), (70, 90)], device, dtype)
    step_together(optimizer := kind(params, 0.1, ema_decay=0.75, **options))
    idle.grad = None
    before, average = snapshot(optimizer)[1], averages_of(optimizer)[1].clone()
    optimizer.step()
    assert {**snapshot(optimizer)[1], "ema": None} == {**before, "ema": None}
    expected = average + 0.25 * (optimizer.master_params()[1] - average)
    torch.testing.assert_close(averages_of(optimizer)[1], expected, rtol=1e-6, atol=1e-6)


def test_a_complex_average_moves_without_a_gradient_too():
    params = make_params([5, (7, 9)], "cpu", torch.complex64)
    step_together(optimizer := fusedopt.AdamW(params, 0.1, ema_decay=0.75))
    idle, params[1].grad = params[1].detach().clone(), None
    average = averages_of(optimizer)[1].clone()
    optimizer.step()
    assert torch.equal(params[1], idle)
    torch.testing.assert_close(averages_of(optimizer)[1], average + 0.25 * (idle - average))


def test_it_moves_without_a_gradient_after_inference_mode_and_a_cast(device):
    _, idle = params = ones(device=device) + ones(device=device)
    optimizer = fusedopt.SGD(params, 1.0, ema_decay=0.5, master_weights=True)
    with torch.inference_mode():
        pushed(optimizer)
    idle.grad = None
    optimizer.step()
    assert (averages_of(optimizer)[1] == 0.25).all()
    idle.data = idle.data.bfloat16()
    optimizer.step()
    assert (averages_of(optimizer)[1] == 0.125).all()


def test_running_out_of_memory_for_an_idle_average_changes_nothing(device, monkeypatch):
    def new_zeros(*_):
        raise MemoryError

    step_together(optimizer := fusedopt.AdamW(params := make_params([5, 7], device), ema_decay=0.5))
    params[1].grad = None
    before = snapshot(optimizer)
    monkeypatch.setattr(torch.Tensor, "new_zeros", new_zeros)
    with pytest.raises(MemoryError):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.Adagrad])
def test_it_starts_from_the_weights_as_they_are_at_the_first_step_that_has_it(kind):
    (p,) = params = ones()
    optimizer = kind(params, ema_decay=1.0)
    optimizer.load_state_dict(optimizer.state_dict())
    p.data.fill_(2)
    assert pushed(optimizer).state[p]["ema"].eq(2).all()

    optimizer.load_state_dict(pushed(kind(ones())).state_dict())  # It has no average.
    p.data.fill_(3)
    assert pushed(optimizer).state[p]["ema"].eq(3).all()


def test_rows_that_a_sparse_gradient_misses_are_averaged_too(device):
    p = torch.zeros(2, 1, device=device)
    optimizer = fusedopt.SGD([p], 1.0, ema_decay=0.5)
    for grad in torch.eye(2, device=device):
        p.grad = grad.view(2, 1).to_sparse(1)
        optimizer.step()
    assert optimizer.state[p]["ema"].flatten().tolist() == [-0.75, -0.5]


@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
def test_a_checkpoint_and_a_copy_go_on_bit_for_bit(device, dtype, options):
    source = fusedopt.AdamW(make_params(SHAPES, device, dtype), ema_decay=0.9, **options)
    step_together(source)
    assert source.state_dict()["param_groups"][0]["fusedopt_format"] == 3
    target = fusedopt.AdamW(clones(params_of(source)))
    target.load_state_dict(through_a_file(source.state_dict()))
    step_together(source, target, twin := copy.deepcopy(source))
    assert snapshot(source) == snapshot(target) == snapshot(twin)


@pytest.mark.parametrize("bad", [1.5, -0.1, float("nan"), "0.999", True, torch.ones(2)], ids=str)
def test_a_bad_decay_is_named(bad):
    with pytest.raises((TypeError, ValueError), match="ema_decay"):
        fusedopt.AdamW(ones(), ema_decay=bad)


def test_a_tensor_decay_is_read_on_every_step_and_stays_a_tensor(device):
    (p,) = params = ones(device=device)
    optimizer = pushed(
        fusedopt.SGD(params, 1.0, ema_decay=(decay := torch.tensor(0.5, device=device)))
    )
    decay.fill_(0.75)
    assert pushed(optimizer).state[p]["ema"].eq(0.125).all()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert optimizer.param_groups[0]["ema_decay"].device == p.device


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.LAMB])
def test_a_graph_follows_a_warm_up_of_the_decay(kind):
    params = make_params(SHAPES, "cuda")
    decay = torch.tensor(0.5, device="cuda")
    graphed = kind(params, 0.1, ema_decay=decay, capturable=True)
    eager = kind(twins := clones(params), 0.1, ema_decay=0.5)
    give_grads(params, twins)
    graphed.step()
    eager.step()
    params[1].grad = twins[1].grad = None
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for value in 0.25, 0.75, 0.875:
        decay.fill_(value)
        eager.param_groups[0]["ema_decay"] = value
        graph.replay()
        eager.step()
    assert snapshot(graphed) == snapshot(eager)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.LAMB, fusedopt.Lion])
def test_on_the_host_it_has_the_same_bits_over_many_chunks(kind):
    params = make_params([3_000_001, 7, 500_000], "cuda", torch.bfloat16)
    here = kind(params, 0.1, ema_decay=0.9, **LEAN)
    there = kind(clones(params), 0.1, ema_decay=0.9, state_device="cpu", **LEAN)
    step_together(here, there)
    assert all(entry["ema"].is_pinned() for entry in there.state.values())
    assert snapshot(here) == snapshot(there)
