import copy
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt import _host
from fusedopt._engine import conveyors, pinned
from fusedopt._engine.pinned import _PinnedPages, pinned_zeros
from native import CSRC, output_of
from optimizers.memory.models import LEAN, Model, made, train, twins
from reference import OPTIMIZERS
from runs import SHAPES, clones, give_grads, make_params, snapshot, step_together, through_a_file

HERE = Path(__file__).parent
RECIPES = [
    *((kind, torch.float32, {}) for kind in OPTIMIZERS[1:]),
    (fusedopt.Adam, torch.float64, {"amsgrad": True}),
    (fusedopt.LAMB, torch.float64, {}),
    (fusedopt.Lion, torch.bfloat16, {"stochastic_rounding": True}),
    *(
        (kind, dtype, options)
        for kind in OPTIMIZERS[1:]
        for dtype, options in [
            (torch.float16, {"master_weights": True}),
            (torch.bfloat16, LEAN),
            (torch.bfloat16, {"state_dtype": "int8", "stochastic_rounding": True}),
        ]
    ),
]


def arrays_of(optimizer):
    values = (value for entry in optimizer.state.values() for value in entry.values())
    return [value for value in values if torch.is_tensor(value) and value.dim() and value.numel()]


def test_chunks_carry_every_element_once_within_their_bays(tmp_path):
    sources = HERE / "check_chunks.cpp", *(CSRC / "core").glob("*.cpp")
    assert output_of(tmp_path, *sources) == "200 plans\n"


def test_the_conveyor_orders_its_copies_however_the_streams_are_scheduled(tmp_path):
    sources = (
        HERE / "check_conveyor.cpp",
        CSRC / "cuda/conveyor.cpp",
        *(CSRC / "core").glob("*.cpp"),
    )
    assert output_of(tmp_path, "-I", HERE / "fake_cuda", *sources) == "60 runs\n"


def test_a_dock_follows_the_state_and_is_drained_before_it_is_replaced(monkeypatch):
    backend, empty = mock.Mock(), torch.empty
    backend.HostLink.side_effect = lambda gpu, address, size: mock.Mock(size=size)
    monkeypatch.setattr(conveyors, "current_backend", lambda: backend)
    monkeypatch.setattr(torch, "empty", lambda size, **_: empty(size, device="meta"))
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    links, each = [], conveyors.Conveyors()
    for size in 1, 8_000_000, 80 << 20, 20 << 30:
        each.state_bytes = size
        links.append(each.link_for(0))
    assert [link.size for link in links] == [512 << 10, 512 << 10, 10 << 20, 384 << 20]
    assert [link.drain.call_count for link in links] == [1, 1, 1, 0]


def test_it_changes_nothing_for_parameters_on_the_cpu():
    pair = twins(Model(), state_device="cpu")
    for each in pair:
        train(*each)
    assert snapshot(pair[0][1]) == snapshot(pair[1][1])


@pytest.mark.parametrize("can_unpin", [True, False])
def test_pages_stay_mapped_for_as_long_as_they_are_pinned(monkeypatch, can_unpin):
    def unpin():
        if not can_unpin:
            raise RuntimeError("driver shutting down")

    monkeypatch.setattr(_PinnedPages, "_stuck", [])
    pages = _PinnedPages(-1, 4096)
    pages.unpin, alive = unpin, weakref.ref(pages)
    del pages
    assert (alive() is None) == can_unpin


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_device": "nvme"}, 'must be "cpu"'),
        ({"state_device": "cpu", "capturable": True}, "graph"),
    ],
)
def test_what_cannot_be_served_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        made(fusedopt.AdamW, Model(), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype", "options"), RECIPES)
def test_a_reused_dock_gives_the_bits_of_state_on_the_gpu(kind, dtype, options):
    params = make_params([*SHAPES, 0, 700_001, 129, (300, 500)], "cuda", dtype)
    params[-1].data = params[-1].data.t()
    twins = clones(params)
    options = {"lr": 0.01, "max_grad_norm": 1.0, **options}
    hosted, plain = kind(params, state_device="cpu", **options), kind(twins, **options)
    for found_inf in (0.0, 1.0, 0.0, 0.0):
        give_grads(params, twins)
        for optimizer in (plain, hosted):
            optimizer.grad_scale = torch.tensor(4.0, device="cuda")
            optimizer.found_inf = torch.tensor(found_inf, device="cuda")
            torch.cuda._sleep(3_000_000)  # The copies get as far ahead as they may.
            optimizer.step()
    assert snapshot(hosted) == snapshot(plain)
    assert all(array.is_pinned() for array in arrays_of(hosted))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype", "options"), RECIPES[::3])
def test_inside_backward_on_a_side_stream(kind, dtype, options):
    model = Model(reentrant=False).to("cuda", dtype)
    pair = twins(model, kind, options, state_device="cpu", step_in_backward=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for each in pair:
            train(*each)
    torch.cuda.synchronize()
    assert snapshot(pair[0][1]) == snapshot(pair[1][1])


@pytest.mark.gpu
@pytest.mark.parametrize("first", [None, "cpu"])
def test_checkpoints_and_copies_pass_between_host_and_gpu(first):
    params = make_params(SHAPES, "cuda", torch.bfloat16)
    step_together(source := fusedopt.AdamW(params, state_device=first, **LEAN))
    target = fusedopt.AdamW(clones(params), state_device=None if first else "cpu")
    target.load_state_dict(through_a_file(source.state_dict()))
    duplicate = copy.deepcopy(source if first else target)
    step_together(source, target, duplicate)
    assert snapshot(target) == snapshot(duplicate) == snapshot(source)
    assert {array.is_cuda for array in arrays_of(target)} == {bool(first)}
    assert all(array.is_pinned() for array in arrays_of(duplicate))


@pytest.mark.gpu
def test_the_state_is_never_whole_on_the_gpu():
    (p,) = make_params([1 << 24], "cuda")
    give_grads([p])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer = fusedopt.AdamW([p], state_device="cpu")
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < 8 * p.numel() / 6


@pytest.mark.gpu
@pytest.mark.parametrize("in_backward", [False, True])
def test_too_little_host_memory_changes_nothing(monkeypatch, in_backward):
    model = Model().cuda()
    optimizer = made(fusedopt.AdamW, model, state_device="cpu", step_in_backward=in_backward)
    before = snapshot(optimizer)
    with monkeypatch.context() as patch:
        patch.setattr(_host, "available_bytes", lambda: 400_000)
        with pytest.raises(RuntimeError, match=r"needs .* GB of host memory"):
            train(model, optimizer)
    assert snapshot(optimizer) == before
    train(model, optimizer)
    assert snapshot(optimizer) != before


@pytest.mark.gpu
@pytest.mark.parametrize("in_another_thread", [False, True])
def test_dropping_it_during_a_capture_leaves_that_capture_whole(monkeypatch, in_another_thread):
    monkeypatch.setattr(_PinnedPages, "_stuck", [])
    held = [fusedopt.AdamW(make_params(SHAPES, "cuda"), state_device="cpu")]
    step_together(*held)
    total, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += 1
        dropper = threading.Thread(target=held.clear)
        if in_another_thread:
            dropper.start()
            dropper.join()
        held.clear()
        total += 1
    graph.replay()
    assert (float(total), _PinnedPages._stuck) == (2, [])


@pytest.mark.gpu
def test_pages_outlive_a_copy_that_is_still_reading_them():
    (source,) = pinned_zeros([torch.empty(1 << 24, device="meta")], 0)
    source.fill_(1)
    torch.cuda._sleep(200_000_000)
    copied = source.cuda(non_blocking=True)
    del source
    assert copied.min() == 1


@pytest.mark.parametrize("release", ["6.6.87.2-microsoft-standard-WSL2", "6.8.0-generic"])
def test_a_failure_to_pin_names_wsl_as_its_cause_there(monkeypatch, release):
    backend = mock.Mock(**{"pin.side_effect": RuntimeError("CUDA error: out of memory")})
    monkeypatch.setattr(pinned, "admit", lambda _: False)
    monkeypatch.setattr(pinned, "current_backend", lambda: backend)
    monkeypatch.setattr(pinned.platform, "release", lambda: release)
    with pytest.raises(RuntimeError, match="could not pin") as caught:
        pinned_zeros([torch.empty(9, device="meta")], 0)
    assert ("WSL 2 caps pinned memory" in str(caught.value)) == ("WSL" in release)
