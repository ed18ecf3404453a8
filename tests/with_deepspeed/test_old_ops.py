"""The functions that only old releases call, called as they do. These need no DeepSpeed."""

import pytest
import torch

from fusedopt.deepspeed._ops import OPS

# An op's numbers after the optimizer and the step, and how many moments it has.
HOST_OPS = {
    "adam": ((0.1, 0.9, 0.999, 1e-8, 0.1, True), 2),
    "lion": ((0.1, 0.9, 0.99, 0.1), 1),
    "adagrad": ((0.1, 1e-10, 0.1), 1),
}


def host_functions(rule):
    op = OPS[f"cpu_{rule}"]("0.12.6")
    getattr(op, f"create_{rule}")(0, *HOST_OPS[rule][0], False)
    return getattr(op, f"{rule}_update"), getattr(op, f"{rule}_update_copy")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("rule", HOST_OPS)
def test_update_copy_also_writes_fp16_weights_on_the_device(rule, dtype, device):
    (update, update_copy), (numbers, moments) = host_functions(rule), HOST_OPS[rule]
    tensors = [*torch.randn(2, 100003).to(dtype), *torch.zeros(moments, 100003)]
    expected, start = [tensor.clone() for tensor in tensors], tensors[0].clone()
    model = torch.zeros(100005, dtype=torch.float16, device=device)  # ZeRO passes a slice.
    for step in (1, 2):
        assert update(0, step, *numbers, *expected) == 0
        assert update_copy(0, step, *numbers, *tensors, model[1:-1]) == 0
        assert torch.equal(model[1:-1].cpu(), expected[0].half())
    assert all(map(torch.equal, tensors, expected))
    assert not torch.equal(tensors[0], start)
    assert model[0] == model[-1] == 0


@pytest.mark.parametrize("rule", HOST_OPS)
def test_a_copy_of_another_size_is_refused_before_the_step(rule):
    numbers, moments = HOST_OPS[rule]
    tensors = torch.ones(2 + moments, 8)
    with pytest.raises(RuntimeError, match="of 8 elements: its 16-bit copy has 7"):
        host_functions(rule)[1](0, 1, *numbers, *tensors, torch.zeros(7).half())
    assert (tensors == 1).all()


def step_with_a_start(version, param, start):
    op = OPS["cpu_adam"](version)
    op.create_adam(0, *HOST_OPS["adam"][0])
    op.adam_update_copy(0, 1, *HOST_OPS["adam"][0], param, *torch.ones(3, len(param)), start)


def test_the_oldest_zero_passes_only_the_first_of_its_fp16_weights(device):
    param, model = torch.ones(8), torch.zeros(10, dtype=torch.float16, device=device)
    step_with_a_start("0.5.8", param, model[1].data)
    assert (param < 1).all()
    assert model.tolist() == [0, *param.half().tolist(), 0]


@pytest.mark.parametrize(("version", "start"), [("0.5.8", 3), ("0.5.9", 0)])
def test_one_weight_is_refused_if_too_few_follow_it_or_the_release_is_later(version, start):
    param, model = torch.ones(8), torch.zeros(10).half()
    with pytest.raises(RuntimeError, match="of 8 elements: its 16-bit copy has 1"):
        step_with_a_start(version, param, model[start])
    assert (param == 1).all()


@pytest.mark.parametrize(("version", "numerator"), [("0.19.7", 1.0), ("0.19.8", 2.0)])
def test_adagrad_keeps_each_releases_decay(version, numerator):
    param, grad, total = torch.tensor([[2.0], [1.0], [12.0]])
    OPS["cpu_adagrad"](version).adagrad_update(0, 1, 1.0, 0.0, 0.5, param, grad, total)
    assert (param.item(), total.item()) == (2 - numerator / 4, 16.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_zero_can_flatten_a_model_and_point_it_at_the_result(device, dtype):
    op = OPS["utils"]("0.9.2")
    params = list(torch.nn.Linear(3, 2).to(device, dtype).parameters())
    flat = op.flatten(params).detach()
    assert torch.equal(flat, torch.cat([param.flatten() for param in params]))
    views = op.unflatten(flat, params)
    flat.fill_(7)
    assert [view.shape for view in views] == [param.shape for param in params]
    assert all((view == 7).all() for view in views)


@pytest.mark.needs_torch(1, 13)
def test_the_checkpoint_writer_sees_tensors_as_their_bytes(device):
    cast = OPS["utils"]("0.17.1").cast_to_byte_tensor
    tensor = torch.tensor([[1, 2], [3, 4]], dtype=torch.int16, device=device)
    assert cast(tensor[1]).tolist() == [3, 0, 4, 0]
    assert [each.tolist() for each in cast([tensor[0, 1], tensor[:0]])] == [[2, 0], []]
    assert cast(tensor).data_ptr() == tensor.data_ptr()
