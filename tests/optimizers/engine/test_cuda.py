import gc
import weakref

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fusedopt
from reference import OPTIMIZERS, checked_step, run_checked
from runs import SHAPES, clones, give_grads, make_params, snapshot

pytestmark = pytest.mark.gpu

# LAMB keeps the first six on chip, through several turns of its ring, and not the last.
LARGE_SHAPES = [4_200_001, 0, 3, 6_400_000, 70_000, 1_000_000, 9_000_001]


def stall(milliseconds):
    torch.cuda._sleep(milliseconds * 1_500_000)


def twins(optimizer, shapes, dtype=torch.float32, **options):
    first = make_params(shapes, "cuda", dtype)
    second = clones(first)
    return first, second, optimizer(first, **options), optimizer(second, **options)


@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"stochastic_rounding": True}),
        (torch.float64, {}),
    ],
)
def test_tensors_that_fill_the_gpu(optimizer, dtype, options):
    params = make_params(LARGE_SHAPES, "cuda", dtype)
    run_checked(optimizer(params, lr=0.1, max_grad_norm=1.0, **options), steps=2)


def test_lamb_is_deterministic_beside_another_streams_kernels():
    first, second, quiet, disturbed = twins(fusedopt.LAMB, LARGE_SHAPES, lr=0.1)
    give_grads(first, second)
    for _ in range(20):
        quiet.step()
    busy, matrix = torch.cuda.Stream(), torch.randn(2048, 2048, device="cuda")
    torch.cuda.synchronize()
    for _ in range(20):
        with torch.cuda.stream(busy):
            matrix @ matrix
        disturbed.step()
    assert all(map(torch.equal, first, second))


def test_two_lambs_on_two_streams():
    first, second, *optimizers = twins(fusedopt.LAMB, LARGE_SHAPES, lr=0.1)
    give_grads(first, second)
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(20):
        for stream, optimizer in zip(streams, optimizers):
            with torch.cuda.stream(stream):
                optimizer.step()
    torch.cuda.synchronize()
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_ordered_on_a_side_stream_with_the_host_far_ahead(optimizer):
    first, second, ahead, control = twins(optimizer, SHAPES)
    grads = [[torch.randn_like(p) for p in first] for _ in range(300)]

    def run(params, stepper, after_step):
        for number, step_grads in enumerate(grads):
            for p, grad in zip(params, step_grads):
                p.grad = grad if number else grad * 2  # The first is written on this stream.
            stepper.param_groups[0]["lr"] = 0.1 / (number + 1)
            stepper.step()
            after_step()

    run(second, control, torch.cuda.synchronize)
    with torch.cuda.stream(torch.cuda.Stream()):
        stall(100)
        run(first, ahead, lambda: None)
    torch.cuda.synchronize()
    assert snapshot(ahead) == snapshot(control)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_gpu_that_is_not_the_current_one(optimizer):
    params = make_params(SHAPES, "cuda:1") + make_params(SHAPES, "cuda:0")
    run_checked(optimizer(params, max_grad_norm=1.0))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_scaled_clipped_step_with_master_weights_does_not_wait_for_the_gpu(optimizer):
    params = make_params(SHAPES, "cuda", torch.float16) + make_params(SHAPES, "cuda")
    lr = torch.tensor(0.1, device="cuda")
    optimizer = optimizer(params, lr, max_grad_norm=1.0, master_weights=True, amp_scaling=True)
    scaler = torch.amp.GradScaler("cuda", init_scale=2.0)

    def train():
        scaler.scale(sum(p.float().sum() for p in params)).backward()
        scaler.step(optimizer)
        scaler.update()

    torch.cuda.set_sync_debug_mode("error")
    try:
        train()
        train()
        # That mode sees only torch's own syncs. An event behind a stall sees any.
        stall(500)
        stalled = torch.cuda.Event()
        stalled.record()
        train()
        assert not stalled.query()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[params[0]]["step"] == 3


@pytest.mark.parametrize(
    ("optimizer", "options", "launches"),
    [(fusedopt.AdamW, {}, 3), (fusedopt.AdamW, {"max_grad_norm": 1.0}, 4), (fusedopt.LAMB, {}, 4)],
)
def test_launches_do_not_grow_with_the_number_of_tensors(optimizer, options, launches):
    for count in (2, 3000):
        params = make_params([100] * count, "cuda")
        give_grads(params)
        stepper = optimizer(params, **options)
        stepper.step()
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            stepper.step()
            torch.cuda.synchronize()
        on_gpu = [e.name for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        assert len([name for name in on_gpu if "Optimizer.step" not in name]) == launches


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_captured_training_step_replays_like_eager_mode(optimizer):
    lr = torch.tensor(0.1, device="cuda")
    first = make_params([*SHAPES, 2_000_000, 9_000_000], "cuda")
    second = clones(first)
    captured = optimizer(first, lr=lr, capturable=True, max_grad_norm=1.0)
    eager = optimizer(second, lr=lr.item(), max_grad_norm=1.0)

    def train(params, stepper):
        stepper.zero_grad()
        sum(p.sin().sum() for p in params).backward()
        stepper.step()

    with torch.cuda.stream(warm_up := torch.cuda.Stream()):
        warm_up.wait_stream(torch.cuda.default_stream())
        train(first, captured)
    torch.cuda.synchronize()
    train(second, eager)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        train(first, captured)

    for replays in (True, True, False, False, True, False, True):
        eager.param_groups[0]["lr"] = lr.mul_(0.8).item()
        graph.replay() if replays else train(first, captured)
        train(second, eager)
        assert torch.equal(captured.grad_norm, eager.grad_norm)
        if optimizer is fusedopt.LAMB:
            assert torch.equal(captured.trust_ratios(), eager.trust_ratios())
    assert snapshot(captured) == snapshot(eager)


def test_a_graph_keeps_its_table_while_others_come_and_go():
    first, second, captured, eager = twins(fusedopt.AdamW, SHAPES, capturable=True)
    bystander = fusedopt.AdamW(others := make_params(SHAPES, "cuda"), capturable=True)
    give_grads(first, second, others)

    def capture(stepper):
        stepper.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            stepper.step()
        return graph

    graph = capture(captured)
    eager.step()
    for _ in range(3):
        graph.replay()
        eager.step()
        capture(bystander).replay()
        for _ in range(300):  # More than the staging pool holds.
            bystander.step()
    assert snapshot(captured) == snapshot(eager)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("options", "warm", "message"),
    [
        ({}, True, "capturable=True"),
        ({"capturable": True}, False, "take one step before the capture"),
        ({"capturable": True, "lr": torch.tensor(0.1)}, True, "on the CPU"),
    ],
)
def test_a_capture_that_could_not_replay_is_refused(options, warm, message):
    params = make_params([5], "cuda")
    optimizer = fusedopt.AdamW(params, **options)
    give_grads(params)
    if warm:
        optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=message):
        optimizer.step()
    checked_step(optimizer)


def test_a_model_that_moves_to_the_gpu_takes_its_state_along():
    model = torch.nn.Linear(8, 8)
    optimizer = fusedopt.AdamW(model.parameters())
    run_checked(optimizer)
    model.cuda()
    run_checked(optimizer)


@pytest.mark.parametrize("count", [2**31 + 4099, 2**32 + 4099])
@pytest.mark.parametrize("optimizer", [fusedopt.AdamW, fusedopt.LAMB])
def test_a_tensor_beyond_32_bit_indices(optimizer, count):
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 9 * count:
        pytest.skip("needs more GPU memory")
    marks = (
        torch.tensor([0, 2**31 - 1, 2**31, count - 4100, count - 4099, count - 1]).unique().cuda()
    )
    small = torch.ones(len(marks), dtype=torch.bfloat16, device="cuda")
    small.grad = torch.arange(1, len(marks) + 1).to(small)
    huge = torch.zeros(count, dtype=torch.bfloat16, device="cuda")
    huge.grad = torch.zeros_like(huge)
    huge[marks], huge.grad[marks] = small, small.grad

    options = {"lr": 0.25, "max_grad_norm": 1.0, "stochastic_rounding": False}
    control, stepper = (optimizer([p], **options) for p in (small, huge))
    checked_step(control)
    stepper.step()
    assert stepper.grad_norm == control.grad_norm
    assert torch.equal(huge[marks], small)
    assert sum(chunk.count_nonzero() for chunk in huge.split(2**27)) == len(marks)


def test_what_a_graph_reports_into_outlives_later_steps():
    params = make_params([5], "cuda")
    optimizer = fusedopt.LAMB(params, capturable=True)
    give_grads(params)
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    reports = weakref.ref(optimizer.grad_norm), weakref.ref(optimizer.trust_ratios())
    optimizer.zero_grad()
    optimizer.step()
    assert all(report() is not None for report in reports)
