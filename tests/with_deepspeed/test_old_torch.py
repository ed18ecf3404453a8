"""What differs under a torch before 1.13, as scripts/test-oldest-stacks installs it."""

import importlib

import pytest
import torch

import fusedopt
from fusedopt._compat import RELEASE
from fusedopt.deepspeed._ops.adam import take_first_step

pytestmark = pytest.mark.skipif(RELEASE >= (1, 13), reason="needs a torch before 1.13")

FLOOR = r"classes need torch 1\.13 or later, and this is 1\..*fusedopt\.deepspeed enable"


@pytest.mark.parametrize("name", ["Adam", "AdamW", "LAMB", "Lion", "Adagrad", "SGD", "Muon"])
def test_a_class_names_its_floor_and_the_hook(name):
    with pytest.raises(ImportError, match=FLOOR):
        getattr(fusedopt, name)


@pytest.mark.parametrize("name", ["apex", "bench.__main__"])
def test_so_does_a_module_that_needs_the_classes(name):
    with pytest.raises(ImportError, match=FLOOR):
        importlib.import_module(f"fusedopt.{name}")


def test_info_takes_a_step_and_says_what_is_served(environment):
    output = environment.run("-m", "fusedopt.info", "--check").stdout
    assert "a real step passed" in output
    assert "only DeepSpeed's ops are served" in output


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("length", [0, 9])
def test_a_parameter_needs_all_of_its_storage(dtype, length):
    """Its length counts elements there, and bytes in later releases."""
    param = torch.ones(10, dtype=dtype)[2:]
    param.grad = torch.ones_like(param)
    take_first_step(param, lr=0.5)
    assert param.tolist() == pytest.approx(8 * [0.495], abs=1e-3)
    param.storage().resize_(length)
    with pytest.raises(RuntimeError, match="it has no memory"):
        take_first_step(param, lr=0.5)


def test_a_subclass_is_a_plain_tensor():
    class Tagged(torch.Tensor):
        pass

    param = torch.ones(4).as_subclass(Tagged)
    param.grad = torch.ones(4)
    take_first_step(param, lr=0.5)
    assert param.tolist() == pytest.approx(4 * [0.495])
