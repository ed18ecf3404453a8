"""The functions of cpu_adam that ZeRO-3 and SuperOffload call. These need no DeepSpeed."""

import math

import pytest
import torch

from fusedopt._compat import STORAGE_METHOD
from fusedopt.deepspeed._contracts import NEWEST
from fusedopt.deepspeed._ops import OPS

pytestmark = pytest.mark.needs_torch(1, 13)  # As the releases that call these do.

ACTIONS = {"adam_update": "update", "adam_rollback": "roll back"}
SUBJECTS = ("it", "its gradient", "its exp_avg", "its exp_avg_sq")  # Of an error, by position.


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


@pytest.mark.parametrize("length", [0, 1, 17, 16384, 140_001])
def test_rollback_follows_its_formula_and_spares_the_neighbours(cpu_adam, length):
    padded = torch.rand(4, length + 32) + 0.1
    expected = padded.double()
    p, g, m, v = expected[:, 15:-17]
    p += 0.1 * m / (1 - 0.9**3) / ((v / (1 - 0.99**3)).sqrt() + 0.05)
    p /= 1 - 0.1 * 0.2
    m.copy_((m - 0.1 * g) / 0.9)
    v.copy_((v - 0.01 * g * g) / 0.99)
    cpu_adam.adam_rollback(-1, 3, 0.1, 0.9, 0.99, 0.05, 0.2, True, *padded[:, 15:-17])
    torch.testing.assert_close(padded, expected.float(), rtol=1e-6, atol=1e-7)


def test_rollback_makes_a_weight_zero_that_is_not_finite_and_keeps_a_nan_moment(cpu_adam):
    param, grad, exp_avg, exp_avg_sq = tensors = torch.ones(4, 5)
    param[0], exp_avg[1], exp_avg_sq[2], param[3] = math.inf, -math.inf, math.nan, math.nan
    cpu_adam.adam_rollback(-1, 3, 0.1, 0.9, 0.99, 0, 0, True, *tensors)
    assert (param == 0).tolist() == [True, True, True, True, False]
    assert exp_avg_sq.isnan().tolist() == [False, False, True, False, False]
    assert (grad == 1).all()


def test_rollback_takes_an_expanded_gradient_and_a_strided_moment(cpu_adam):
    numbers, expected = (-1, 3, 0.1, 0.9, 0.99, 0, 0, True), torch.full((4, 40), 0.5)
    param, exp_avg, wide = torch.full((40,), 0.5), torch.full((40,), 0.5), torch.full((80,), 0.5)
    cpu_adam.adam_rollback(*numbers, *expected)
    cpu_adam.adam_rollback(*numbers, param, torch.tensor(0.5).expand(40), exp_avg, wide[::2])
    assert torch.equal(torch.stack([param, wide[1::2], exp_avg, wide[::2]]), expected)


@pytest.mark.parametrize("function", ACTIONS)
@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("step", [1, 2])
def test_a_tensor_whose_storage_was_freed_is_refused(cpu_adam, function, position, step):
    others, freed = list(torch.ones(3, 8)), torch.ones(8 * step)[::step]
    getattr(freed, STORAGE_METHOD)().resize_(0)
    tensors = [*others[:position], freed, *others[position:]]
    message = f"cannot {ACTIONS[function]} a parameter .*: {SUBJECTS[position]} has no memory"
    with pytest.raises(RuntimeError, match=message):
        getattr(cpu_adam, function)(-1, 1, 0.1, 0.9, 0.99, 0, 0, True, *tensors)
    assert (torch.stack(others) == 1).all()


@pytest.mark.parametrize("function", ACTIONS)
@pytest.mark.parametrize("position", [0, 2, 3])
def test_an_expanded_parameter_or_moment_is_refused_before_any_write(cpu_adam, function, position):
    tensors = [torch.full((8,), value) for value in (1.0, 2.0, 1.0, 1.0)]
    tensors[position] = torch.ones(1).expand(8)
    cause = f"{SUBJECTS[position]} has elements that overlap in memory"
    with pytest.raises(RuntimeError, match=f"cannot {ACTIONS[function]} a parameter .*: {cause}"):
        getattr(cpu_adam, function)(-1, 1, 0.1, 0.9, 0.99, 0, 0, True, *tensors)
    assert [tensor.unique().tolist() for tensor in tensors] == [[1], [2], [1], [1]]


def test_rollback_refuses_what_is_not_float32(cpu_adam):
    param, *moments = torch.ones(3, 8)
    with pytest.raises(RuntimeError, match=r"the gradient has 8 elements of torch\.bfloat16"):
        cpu_adam.adam_rollback(-1, 1, 0.1, 0.9, 0.99, 0, 0, True, param, param.bfloat16(), *moments)
    assert (param == 1).all()


def test_a_missing_function_is_named(cpu_adam):
    with pytest.raises(AttributeError, match="cpu_adam op, but not its function zenflow_adam_wait"):
        cpu_adam.zenflow_adam_wait(0)
