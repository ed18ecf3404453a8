import inspect

import pytest
import torch

import fusedopt
from fusedopt._compat import STORAGE_METHOD
from reference import OPTIMIZERS, run_checked
from runs import give_grads, make_params, snapshot


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def with_grad(param, grad=None):
    param.grad = torch.ones_like(param) if grad is None else grad
    return param


def with_resized_grad(device):
    param = with_grad(torch.ones(4, device=device))
    param.grad.data = torch.ones(3, device=device)
    return param


def with_freed_storage(device):
    param = with_grad(torch.ones(64, device=device)[32:])
    getattr(param, STORAGE_METHOD)().resize_(0)
    return param


BAD_PARAMS = {
    "its gradient is sparse": lambda d: with_grad(x := torch.ones(4, device=d), x.to_sparse()),
    "it is sparse": lambda d: with_grad(x := torch.ones(4, device=d).to_sparse(), x.clone()),
    "it is on neither the CPU": lambda d: with_grad(torch.ones(4, device="meta")),
    "it is not float32": lambda d: with_grad(torch.ones(4, device=d, dtype=torch.int64)),
    "it is not float32,": lambda d: with_grad(torch.ones(4, device=d, dtype=torch.int16)),
    "it has elements that overlap": lambda d: with_grad(torch.ones(1, device=d).expand(4)),
    "it has elements that overlap in": lambda d: with_grad(torch.ones(9, device=d).unfold(0, 3, 2)),
    "it is a conjugated": lambda d: with_grad(torch.ones(4, device=d, dtype=torch.cfloat).conj()),
    "it is a tensor subclass": lambda d: with_grad(Opaque(x := torch.ones(4, device=d)), x),
    "its gradient has another shape": with_resized_grad,
    "it has no memory": with_freed_storage,
}


@pytest.mark.parametrize("cause", BAD_PARAMS)
def test_a_bad_parameter_is_named_and_nothing_is_written(device, cause):
    good, new = make_params([10, 10], device)
    optimizer = fusedopt.AdamW([good])
    run_checked(optimizer, steps=1)
    before = snapshot(optimizer)
    optimizer.add_param_group({"params": [with_grad(new), BAD_PARAMS[cause](device)]})
    with pytest.raises(RuntimeError, match=f"parameter 1 of group 1 .*: {cause}"):
        optimizer.step()
    optimizer.param_groups.pop()
    assert snapshot(optimizer) == before
    assert len(optimizer.state) == 1


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("exp_avg", torch.ones(11), r"its exp_avg has the shape \(11,\)"),
        ("exp_avg_sq", torch.ones(2, 5), r"its exp_avg_sq has the shape \(2, 5\)"),
        ("exp_avg", torch.ones(10, dtype=torch.int16), "its exp_avg is torch.int16"),
        ("exp_avg", None, "its exp_avg is a NoneType"),
        ("step", torch.ones(2), "its step is .* not a count"),
    ],
)
def test_bad_state_is_named_and_nothing_is_written(device, key, value, cause):
    params = make_params([10, 10], device)
    optimizer = fusedopt.AdamW(params)
    run_checked(optimizer, steps=1)
    optimizer.state[params[1]][key] = None if value is None else value.to(device)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"parameter 1 of group 0 .*: {cause}"):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_errors_use_the_names_that_torch_keeps():
    optimizer = fusedopt.AdamW([with_resized_grad("cpu")])
    optimizer.param_groups[0]["param_names"] = ["head.weight"]
    with pytest.raises(RuntimeError, match=r"parameter 'head\.weight' of group 0"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_refused():
    with pytest.raises(ValueError, match="twice"):
        fusedopt.AdamW(make_params([3], "cpu") * 2)


BAD_OPTIONS = [
    ({"lr": float("nan")}, "lr must be at least 0"),
    ({"lr": "1e-3"}, "lr must be a number, not str"),
    ({"lr": torch.ones(2)}, "tensor lr must hold one"),
    ({"betas": (0.9, 1.0)}, r"betas\[1\] must be at least 0 and below 1"),
    ({"betas": (-0.1, 0.9)}, r"betas\[0\] must be"),
    ({"eps": -1e-8}, "eps must be"),
    ({"weight_decay": float("inf")}, "weight_decay must be at least 0 and finite"),
    ({"max_grad_norm": -1}, "max_grad_norm must be above 0"),
    ({"seed": -1}, "seed must be"),
    ({"state_dtype": torch.int32}, "state_dtype must be one of"),
    ({"master_weights": True, "master_bits": 16}, "master_bits must be 24 or 32"),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        *BAD_OPTIONS,
        ({"lr": -1}, "lr must be at least 0"),
        ({"lr": torch.tensor(-1.0)}, "lr must be at least 0"),
        ({"betas": 0.9}, "betas must be a pair"),
        ({"maximize": "False"}, "maximize must be True or False"),
        ({"master_weights": True, "stochastic_rounding": True}, "nothing to round"),
    ],
)
def test_bad_options_are_refused_in_the_constructor_and_in_groups(optimizer, options, message):
    if not options.keys() <= inspect.signature(optimizer).parameters.keys():
        message = "unexpected keyword|" + message
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer(make_params([1], "cpu"), **options)
    optimizer = optimizer(make_params([1], "cpu"))
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.add_param_group({"params": make_params([1], "cpu"), **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_schedule_that_rounds_to_below_zero_steps_and_resumes(optimizer):
    (p,) = make_params([5], "cpu")
    optimizer = optimizer([p], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, end_factor=0.0, total_iters=5)
    give_grads([p])
    for _ in range(5):
        optimizer.step()
        schedule.step()
    assert optimizer.param_groups[0]["lr"] < 0
    before = p.clone()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert torch.equal(p, before)


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS)
def test_an_option_that_goes_bad_later_is_refused_by_the_step(options, message):
    optimizer = fusedopt.AdamW([{"params": make_params([5], "cpu")} for _ in range(2)])
    run_checked(optimizer, steps=1)
    before = snapshot(optimizer)
    optimizer.param_groups[1].update(options)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_differentiable_is_refused():
    with pytest.raises(ValueError, match="differentiable"):
        fusedopt.Adam(make_params([1], "cpu"), differentiable=True)


def test_an_option_that_cannot_act_on_a_parameter_is_refused():
    params = make_params([3], "cpu", torch.complex64)
    optimizer = fusedopt.AdamW(params, state_dtype=torch.bfloat16)
    give_grads(params)
    with pytest.raises(RuntimeError, match="no complex form"):
        optimizer.step()
    assert not optimizer.state
