"""A wrapper around one dense tensor of its own shape and dtype is updated. Others are refused."""

import copy

import pytest
import torch

import fusedopt
from reference import OPTIMIZERS
from runs import clones, give_grads, make_params

pytestmark = pytest.mark.needs_torch(2, 1)


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, like, **parts):
        facts = {"dtype": like.dtype, "device": like.device, "strides": like.stride()}
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, **facts)

    def __init__(self, like, **parts):
        self.parts = list(parts)
        vars(self).update(parts)

    def __tensor_flatten__(self):
        return self.parts, None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def wrapped(tensor, depth=1):
    return wrapped(Wrapper(tensor, held=tensor), depth - 1) if depth else tensor


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, {"master_weights": True})]
)
def test_wrappers_train_and_resume_like_what_they_hold(device, kind, dtype, options):
    plain = make_params([(5, 3), 7, (2, 2)], device, dtype)
    held = [p.detach() for p in clones(plain)]
    params = [wrapped(tensor, depth).requires_grad_() for depth, tensor in enumerate(held)]
    control, optimizer = (kind(each, max_grad_norm=1.0, **options) for each in (plain, params))
    for depth in range(3):
        give_grads(plain)
        for ours, theirs in zip(params, plain):
            ours.grad = wrapped(theirs.grad, depth if type(ours) is Wrapper else 0)
        control.step()
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert all(map(torch.equal, held, plain))
    assert all(map(torch.equal, optimizer.master_params(), control.master_params()))


@pytest.mark.parametrize(
    "parts",
    [
        lambda x: {},
        lambda x: {"held": x.half()},
        lambda x: {"held": x.flatten()},
        lambda x: {"held": None},
        lambda x: {"held": x.clone(), "scale": x.sum()},
    ],
    ids=["nothing", "another dtype", "another shape", "no tensor", "two tensors"],
)
def test_other_wrappers_are_refused(device, parts):
    good, like = torch.ones(2, 4, 3, device=device)
    bad = Wrapper(like, **parts(like))
    good.grad, bad.grad = torch.ones(2, 4, 3, device=device)
    optimizer = fusedopt.AdamW([good, bad])
    with pytest.raises(RuntimeError, match=r"parameter 1 of group 0 .*: it is a tensor subclass"):
        optimizer.step()
    assert (good == 1).all()
    assert not optimizer.state


def test_torchaos_float8_weight(device):
    float8 = pytest.importorskip("torchao.float8.fsdp_utils")
    (plain,) = make_params([(16, 16)], device)
    held = plain.detach().clone()
    weight = float8.WeightWithDynamicFloat8CastTensor(
        held, float8.LinearMMConfig(), torch.float8_e4m3fn
    )
    param = torch.nn.Parameter(weight)
    control, optimizer = fusedopt.AdamW([plain]), fusedopt.AdamW([param])
    # To look at a scale on the meta device is an error, as on a GPU it is a wait.
    for scale in (None, torch.ones((), device="meta")):
        param._precomputed_scale = scale
        give_grads([plain])
        param.grad = plain.grad
        version = param._version
        control.step()
        optimizer.step()
        assert param._version > version
    assert torch.equal(held, plain)
    assert torch.equal(optimizer.state[param]["exp_avg"], control.state[plain]["exp_avg"])
