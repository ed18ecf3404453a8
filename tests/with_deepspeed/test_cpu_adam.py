"""The functions of cpu_adam that ZeRO-3 and SuperOffload call. These need no DeepSpeed."""

import pytest
import torch

from fusedopt.deepspeed._contracts import NEWEST
from fusedopt.deepspeed._ops import OPS

pytestmark = pytest.mark.needs_torch(1, 13)  # As the releases that call these do.


@pytest.fixture
def cpu_adam():
    op = OPS["cpu_adam"](NEWEST)
    op.create_adam(-1, 0.1, 0.9, 0.999, 1e-8, 0.1, False, False)
    return op


@pytest.mark.parametrize("factor", [0.37, 0.0])
def test_the_scaled_update_multiplies_and_its_pieces_give_the_same_bits(cpu_adam, factor):
    numbers = (-1, 3, 0.1, 0.9, 0.999, 1e-8, 0.1, True)
    tensors = torch.rand(4, 10007)  # The parameter, the gradient and the moments.
    expected, whole, pieces = tensors.clone(), tensors.clone(), tensors.clone()
    expected[1] *= factor
    cpu_adam.adam_update(*numbers, *expected)
    expected[1] = tensors[1]
    cpu_adam.adam_update_scaled(*numbers, *whole, factor)
    torch.testing.assert_close(whole, expected, rtol=1e-6, atol=1e-7)

    out, size = torch.zeros(10007, dtype=torch.bfloat16), 3 * cpu_adam.adam_block_numel()
    for piece, share in zip(pieces.split(size, dim=1), out.split(size)):
        cpu_adam.adam_update_scaled_copy(*numbers, *piece, factor, share)
    assert torch.equal(pieces, whole)
    assert torch.equal(out, whole[0].bfloat16())


@pytest.mark.parametrize("shape", [(300007,), (6, 9)])
def test_rollback_undoes_a_step(cpu_adam, shape):
    cpu_adam.create_adam(-2, 0.1, 0.9, 0.999, 1e-8, 0.1, True, False)
    tensors = [each.T if each.dim() == 2 else each for each in torch.rand(4, *shape)]
    start, numbers = [each.clone() for each in tensors], (-2, 3, 0.1, 0.9, 0.999, 1e-3, 0.1, True)
    cpu_adam.adam_update(*numbers, *tensors)
    assert (tensors[0] - start[0]).abs().mean() > 1e-3
    assert cpu_adam.adam_rollback(*numbers, *tensors) == 0
    torch.testing.assert_close(tensors, start, rtol=1e-5, atol=1e-6)


def test_rollback_of_a_first_step_leaves_no_negative_moment(cpu_adam):
    numbers = (-1, 1, 0.1, 0.9, 0.999, 1e-8, 0.0, True)
    tensors = torch.cat([torch.randn(2, 1000), torch.zeros(2, 1000)])
    cpu_adam.adam_update(*numbers, *tensors)
    cpu_adam.adam_rollback(*numbers, *tensors)
    assert 0 <= tensors[3].min() <= tensors[3].max() < 1e-8


def test_rollback_refuses_what_is_not_float32(cpu_adam):
    param, *moments = torch.ones(3, 8)
    with pytest.raises(RuntimeError, match=r"the gradient has 8 elements of torch\.bfloat16"):
        cpu_adam.adam_rollback(-1, 1, 0.1, 0.9, 0.99, 0, 0, True, param, param.bfloat16(), *moments)
    assert (param == 1).all()


def test_a_missing_function_is_named(cpu_adam):
    with pytest.raises(AttributeError, match="cpu_adam op, but not its function zenflow_adam_wait"):
        cpu_adam.zenflow_adam_wait(0)
