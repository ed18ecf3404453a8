import pytest
import torch

from fusedopt.transformers._names import classes


@pytest.fixture
def train(example, device, reset_accelerate):
    with_accelerate = example("with_accelerate", needs="accelerate")
    from accelerate import Accelerator

    def train(precision):
        reset_accelerate()
        accelerator = Accelerator(
            cpu=device == "cpu", mixed_precision=precision, gradient_accumulation_steps=2
        )
        return with_accelerate.train(accelerator, steps=8)

    return train


@pytest.mark.parametrize("mixed", [False, True])
def test_trains_as_with_torchs_adamw(train, switch_to_torch, device, mixed):
    precision = {"cpu": "bf16", "cuda": "fp16"}[device] if mixed else "no"
    ours = train(precision)
    assert ours[-1] < 0.9 * ours[0]
    switch_to_torch()
    assert ours == pytest.approx(train(precision), rel=2e-3 if mixed else 1e-4)


@pytest.mark.parametrize("kind", classes())
def test_a_prepared_optimizer_takes_set_to_none(kind):
    """torch.distributed.checkpoint passes it, when the Trainer resumes under FSDP2."""
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    weight = torch.ones(2, 1, requires_grad=True)
    optimizer = accelerator.prepare(kind([weight]))
    weight.sum().backward()
    optimizer.zero_grad(set_to_none=False)
    assert weight.grad.tolist() == [[0], [0]]
    optimizer.zero_grad(set_to_none=True)
    assert weight.grad is None
