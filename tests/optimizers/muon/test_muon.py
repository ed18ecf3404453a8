"""Muon's rule and shapes, and the options that it shares with the others."""

import copy
import pickle
from functools import partial

import pytest
import torch

import fusedopt
from fusedopt._muon import schedule, stages
from fusedopt._muon.scratch import Scratch
from optimizers.memory.models import LEAN, Model, train
from optimizers.muon.exact import USUAL, error_of, first_update, orthogonal
from runs import clones, give_grads, make_params, params_of, snapshot, step_together, through_a_file

SHAPES = [(40, 24), (24, 40), (40, 24), (3, 16, 50), (8, 3, 3, 3), (0, 5), (130, 70)]
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch.optim.Muon")


def mixed(params, **options):
    """The last two are AdamW's."""
    groups = [{"params": params[:-2]}, {"params": params[-2:], "use_muon": False}]
    return fusedopt.Muon(groups, **{"lr": 0.02, **options})


def model_on(device, dtype=torch.float32):
    return make_params([*SHAPES, 7, (5, 9)], device, dtype)


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("shape", [(30, 70), (70, 30), (33, 33)], ids=str)
@pytest.mark.parametrize("rule", [None, "original", "match_rms_adamw", "spectral_unclamped"])
def test_it_follows_the_rule(device, nesterov, shape, rule):
    (p,) = make_params([shape], device)
    optimizer = fusedopt.Muon([p], 0.1, 0.5, 0.9, nesterov, adjust_lr_fn=rule)
    ratio = shape[0] / shape[1]
    gains = {"match_rms_adamw": 0.2 * max(shape) ** 0.5, "spectral_unclamped": ratio**0.5}
    b = 0
    for _ in range(3):
        give_grads([p])
        before, g = p.detach().double(), p.grad.double()
        optimizer.step()
        b = 0.9 * b + 0.1 * g
        update = gains.get(rule, max(1, ratio) ** 0.5) * orthogonal(
            0.9 * b + 0.1 * g if nesterov else b
        )
        assert error_of(0.95 * before - p, 0.1 * update) < (0.02 if device == "cuda" else 1e-4)
        assert error_of(optimizer.state[p]["momentum_buffer"], b) < 1e-6
    assert optimizer.state[p]["step"] == 3


@pytest.mark.parametrize(
    ("shape", "group", "matrices"),
    [
        ((4, 12, 30), {}, (4, 12, 30)),
        ((12, 6, 5), {"flatten": True}, (12, 30)),
        ((12, 5, 3, 2), {}, (12, 30)),
        ((12, 5, 1, 3, 2), {}, (12, 30)),
        ((36, 30), {"row_parts": 3}, (3, 12, 30)),
        ((2, 24, 30), {"row_parts": 2}, (4, 12, 30)),
    ],
)
@pytest.mark.parametrize("layout", ["dense", "reversed", "gaps"])
def test_each_shape_is_cut_into_its_matrices(device, shape, group, matrices, layout):
    values = torch.randn(matrices, device=device)
    if len(matrices) == 3:
        values[0] *= 1e-4  # Each has its own norm.
    p = {
        "dense": torch.zeros(shape, device=device),
        "reversed": torch.zeros(shape[::-1], device=device).permute(*range(len(shape))[::-1]),
        "gaps": torch.zeros(*shape, 2, device=device)[..., 0],
    }[layout]
    p.grad = values.view(shape)
    fusedopt.Muon([{"params": [p], **group}], lr=1.0).step()
    assert error_of(-p.reshape(matrices), orthogonal(values)) < 0.02


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"ns_steps": 0}, []),
        ({"ns_steps": 7}, USUAL[:1] * 7),
        ({"ns_coefficients": [2, -1.5, 0.5], "ns_steps": 2}, [(2, -1.5, 0.5)] * 2),
        ({"ns_coefficients": [USUAL[0], [2, -1.5, 0.5]]}, [USUAL[0], (2, -1.5, 0.5)]),
    ],
)
def test_coefficients_and_steps_may_be_chosen(device, options, steps):
    gradient = torch.randn(20, 64, device=device)
    ours = first_update(partial(fusedopt.Muon, **options), gradient)
    assert error_of(ours, orthogonal(gradient, steps)) < 0.02


def test_the_other_groups_are_adamw_under_one_norm(device):
    ours = mixed(params := model_on(device), max_grad_norm=1.0, maximize=True)
    twins = clones(params)
    muon = fusedopt.Muon(twins[:-2], 0.02, maximize=True)
    adamw = torch.optim.AdamW(twins[-2:], 0.02, (0.9, 0.95), 1e-8, 0.1, maximize=True)
    for _ in range(3):
        give_grads(params, twins)
        norm = torch.nn.utils.clip_grad_norm_(twins, 1.0)
        for each in ours, muon, adamw:
            each.step()
        torch.testing.assert_close(ours.grad_norm, norm)
    torch.testing.assert_close(params, twins, rtol=0, atol=3e-4 if device == "cuda" else 1e-5)
    buffers = [
        each.state[p]["momentum_buffer"] for each, p in ((ours, params[0]), (muon, twins[0]))
    ]
    torch.testing.assert_close(*buffers)


@pytest.mark.parametrize("spoilt", [0, -1, None])
def test_one_skip_serves_all_groups(device, spoilt):
    optimizer = mixed(params := model_on(device), max_grad_norm=1.0, ema_decay=0.5)
    step_together(optimizer)
    before = snapshot(optimizer)
    if spoilt is None:
        optimizer.found_inf = torch.ones((), device=device)
    else:
        params[spoilt].grad[0] = torch.inf
    optimizer.step()
    assert snapshot(optimizer) == before
    assert optimizer.skipped_steps == (spoilt is not None)


def test_a_loss_scale_is_taken_out(device):
    params = model_on(device)
    scaled, plain = mixed(params), mixed(twins := clones(params))
    give_grads(params, twins)
    for p in params:
        p.grad *= 1024
    scaled.grad_scale = torch.tensor(1024.0, device=device)
    scaled.step()
    plain.step()
    assert snapshot(scaled) == snapshot(plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_follow_float32_and_the_average_follows_them(device, dtype):
    params = model_on(device, dtype)
    narrow = mixed(params, master_weights=True, ema_decay=0.5)
    wide = mixed(clones(params, torch.float32), ema_decay=0.5)
    expected = params[0].detach().float()
    for _ in range(3):
        step_together(narrow, wide, steps=1)
        expected = (expected + params_of(wide)[0].detach()) / 2
    assert all(map(torch.equal, narrow.master_params(), params_of(wide)))
    torch.testing.assert_close(narrow.state[params[0]]["ema"], expected)


def test_small_updates_count_in_plain_bf16(device):
    p = torch.ones(100, 200, device=device, dtype=torch.bfloat16)
    p.grad = torch.randn_like(p)
    optimizer = fusedopt.Muon([p], 1e-3, 0.0)
    for _ in range(40):
        optimizer.step()
    exact = 0.04 * orthogonal(p.grad)
    share = ((1 - p.double()) * exact).sum() / exact.square().sum()
    assert share.item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("option", ["amsgrad", "bias_correction", "decoupled_weight_decay"])
def test_an_option_of_one_adamw_group_stays_there(option):
    special, plain = make_params([5, 5], "cpu")
    own = {"params": [special], "use_muon": False, option: option == "amsgrad"}
    both = fusedopt.Muon([own, {"params": [plain], "use_muon": False}], 0.1)
    alone = fusedopt.Muon([{"params": clones([special, plain]), "use_muon": False}], 0.1)
    step_together(both, alone)
    assert snapshot(both)[1] == snapshot(alone)[1]


def test_8_bit_momentum_stays_near_float32(device):
    params = model_on(device)
    start = [p.detach().double() for p in params]
    step_together(
        coded := mixed(params, state_dtype="int8"), mixed(twins := clones(params)), steps=20
    )
    assert coded.state[params[0]]["momentum_buffer_codes"].dtype == torch.uint8
    assert error_of(params[0] - start[0], twins[0].detach() - start[0]) < 0.03


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float64, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {**LEAN, "ema_decay": 0.9}),
    ],
    ids=str,
)
def test_checkpoints_pickles_and_state_on_the_host_give_the_same_bits(device, dtype, options):
    step_together(source := mixed(model_on(device, dtype), **options))
    target = mixed(clones(params_of(source)), lr=5.0, state_device="cpu")
    target.load_state_dict(through_a_file(source.state_dict()))
    step_together(source, target, twin := pickle.loads(pickle.dumps(source)))
    assert snapshot(source) == snapshot(target) == snapshot(twin)


@pytest.mark.needs_torch(2, 1)
@pytest.mark.parametrize("options", [{"step_in_backward": True}, {"grad_device": "cpu"}], ids=str)
def test_the_gradients_may_be_used_up_or_parked_in_backward(device, options):
    models = [model := Model().to(device), copy.deepcopy(model)]
    pair = [
        fusedopt.Muon(fusedopt.muon_groups(m), 0.02, **o) for m, o in zip(models, (options, {}))
    ]
    for each in zip(models, pair):
        train(*each)
    torch.testing.assert_close(*map(params_of, pair), rtol=0, atol=3e-4)


@pytest.mark.needs_torch(2, 1)
def test_inside_backward_a_bad_gradient_skips_its_own_matrix(device):
    params = make_params([(8, 9), (8, 9)], device)
    before = clones(params)
    optimizer = fusedopt.Muon(params, step_in_backward=True, max_grad_norm=torch.inf)
    (params[0].sum() * torch.nan + params[1].sum()).backward()
    optimizer.step()
    assert list(map(torch.equal, params, before)) == [True, False]
    assert params[1].isfinite().all()


def scratch_of_a_step(optimizer, monkeypatch, limit):
    sizes = []

    def noted(memory):
        sizes.append(len(memory))
        return Scratch(memory)

    with monkeypatch.context() as patch:
        patch.setattr(schedule, "SCRATCH_BYTES", limit)
        patch.setattr(stages, "Scratch", noted)
        optimizer.step()
    return max(sizes)


def test_many_waves_give_the_result_of_one_within_their_memory(device, monkeypatch):
    params = make_params(4 * [(40, 24), (24, 24)] + [7, 7], device)
    together, apart = mixed(params), mixed(twins := clones(params))
    give_grads(params, twins)
    together.step()
    assert 20_000 < scratch_of_a_step(apart, monkeypatch, 40_000) <= 40_000
    torch.testing.assert_close(params, twins, rtol=0, atol=3e-4)


@pytest.mark.parametrize(
    ("shape", "group"),
    [((27, 12, 20), {}), ((27, 24, 8), {"row_parts": 2}), ((648, 20), {"row_parts": 54})],
    ids=str,
)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"state_dtype": "int8", "ema_decay": 0.5, "state_device": "cpu"}],
    ids=["plain", "lean"],
)
def test_a_large_stack_goes_in_parts(device, monkeypatch, shape, group, is_transposed, options):
    def stack():
        torch.manual_seed(0)
        values = torch.randn(shape, device=device).bfloat16()
        return values.mT.contiguous().mT if is_transposed and len(shape) == 3 else values

    options = {"lr": 0.02, "master_weights": True, "max_grad_norm": 1.0, **options}
    pair = [fusedopt.Muon([{"params": [stack()], **group}], **options) for _ in range(2)]
    whole, parted = pair
    for _ in range(3):
        give_grads(*map(params_of, pair))
        assert scratch_of_a_step(whole, monkeypatch, 10**9) > 60_000
        assert scratch_of_a_step(parted, monkeypatch, 60_000) <= 60_000
    states = [{**each.get_state(*params_of(each)), "": each.master_params()} for each in pair]
    assert states[1]["step"] == 3
    moves = [state.pop("")[0] - stack() for state in states]
    assert error_of(moves[1], moves[0].double()) < 0.03
    assert error_of(*(state["momentum_buffer"].double() for state in states)) < 0.03
    if "ema" in states[0]:
        assert error_of(*(state["ema"].double() - stack() for state in states)) < 0.03


@pytest.mark.parametrize("steps", [0, 2])
def test_running_out_of_memory_changes_nothing(device, monkeypatch, steps):
    def empty(*arguments, dtype=None, real=torch.empty, **options):
        if dtype == torch.uint8:
            raise MemoryError
        return real(*arguments, dtype=dtype, **options)

    step_together(optimizer := mixed(params := model_on(device)), steps=steps)
    give_grads(params)
    before = snapshot(optimizer)
    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(MemoryError):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shapes",
    [[(4096, 1024)] * 40, [(2048, 2048)] * 20, [(128, 768, 2048)]],
    ids=["tall", "square", "stack"],
)
def test_temporaries_stay_within_a_gigabyte(shapes):
    step_together(optimizer := fusedopt.Muon(make_params(shapes, "cuda")), steps=1)
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1e9


@pytest.mark.gpu
def test_a_graph_replays_like_eager_mode():
    params, lr = model_on("cuda"), torch.tensor(0.02, device="cuda")
    graphed = mixed(params, lr=lr, capturable=True, max_grad_norm=1.0)
    eager = mixed(clones(params), lr=lr, max_grad_norm=1.0)
    step_together(graphed, eager, steps=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(3):
        lr.mul_(0.5)
        graph.replay()
        eager.step()
    assert snapshot(graphed) == snapshot(eager)


@needs_torchs
@pytest.mark.parametrize("order", [1, -1], ids=["to torch", "from torch"])
def test_checkpoints_go_both_ways(device, order):
    saver, loader = (fusedopt.Muon, torch.optim.Muon)[::order]
    params = make_params([(40, 24), (24, 60)], device)
    step_together(source := saver(params, 0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw"))
    target = loader(twins := clones(params))
    target.load_state_dict(through_a_file(source.state_dict()))
    start = [p.detach().double() for p in params]
    step_together(source, target, steps=1)
    for p, twin, before in zip(params, twins, start):
        assert error_of(twin - before, p.detach() - before) < 0.04


@pytest.mark.parametrize(
    "other",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        fusedopt.AdamW,
        partial(fusedopt.SGD, momentum=0.9),
    ],
)
def test_no_other_rule_shares_its_checkpoints(other):
    pair = [kind(make_params([(4, 5)], "cpu")) for kind in (fusedopt.Muon, other)]
    step_together(*pair)
    for source, target in pair, pair[::-1]:
        if type(target) is not torch.optim.SGD:
            with pytest.raises(ValueError, match="another update rule"):
                target.load_state_dict(source.state_dict())


def test_a_checkpoint_that_marks_each_group_as_the_original_muon_does_loads():
    groups = [{"params": make_params([(4, 5)], "cpu"), "use_muon": switch} for switch in (1, 0)]
    step_together(optimizer := fusedopt.Muon(groups))
    before, saved = snapshot(optimizer), optimizer.state_dict()
    keys = "params", "lr", "momentum", "use_muon"
    saved["param_groups"] = [{key: group[key] for key in keys} for group in saved["param_groups"]]
    optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before


@pytest.mark.parametrize(
    ("shape", "options", "advice"),
    [
        (5, {}, "no matrix.*use_muon=False"),
        ((10, 4), {"row_parts": 3}, "10 rows cannot be cut"),
        ((10, 4), {"row_parts": 0}, "row_parts must be"),
        ((10, 4), {"use_muon": "False"}, "use_muon must be True or False"),
        ((10, 4), {"momentum": 1.0}, "below 1"),
        ((10, 4), {"ns_steps": 100}, "ns_steps must be"),
        ((10, 4), {"ns_coefficients": (1, 2)}, "three finite numbers"),
        ((10, 4), {"ns_coefficients": "polar"}, "polar_express"),
        ((10, 4), {"ns_coefficients": "polar_express", "ns_steps": 6}, "has 5 steps"),
        ((10, 4), {"adjust_lr_fn": "rms"}, "match_rms_adamw"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(shape, options, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        fusedopt.Muon([{"params": make_params([shape], "cpu"), **options}])


def test_a_vector_that_is_swapped_in_is_refused_with_nothing_changed():
    step_together(optimizer := mixed(model_on("cpu")))
    optimizer.param_groups[0]["params"] += make_params([5], "cpu")
    give_grads(params_of(optimizer))
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"no matrix.*Nothing was changed"):
        optimizer.step()
    assert snapshot(optimizer) == before
