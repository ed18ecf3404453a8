import pytest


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
