"""Mixed precision with clipping, which Lightning refuses to do for torch's fused AdamW."""

from functools import partial

import pytest
import torch

import fusedopt

STEPS = 4


@pytest.fixture
def fit(example, device):
    with_lightning = example("with_lightning", needs="lightning")
    from lightning.pytorch import Trainer
    from lightning.pytorch.plugins import MixedPrecision

    def fit(make_optimizer=None, **options):
        """Returns the first moments, which show the scale of the gradients as weights do not."""
        torch.manual_seed(0)
        model = with_lightning.LanguageModel()
        model.gpt.blocks = model.gpt.blocks[:1]  # A CPU may have no 16-bit arithmetic.
        if make_optimizer:
            model.configure_optimizers = lambda: make_optimizer(model.parameters(), lr=1e-3)
        # The first step overflows, and the scale then falls to one that works.
        scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-30)
        trainer = Trainer(
            accelerator=device,
            devices=1,
            max_steps=STEPS,
            plugins=MixedPrecision("16-mixed", device, scaler),
            barebones=True,
            **options,
        )
        trainer.fit(model)
        entries = trainer.optimizers[0].state.values()
        assert {entry["step"].item() for entry in entries} == {STEPS - 1}
        return torch.cat([entry["exp_avg"].flatten() for entry in entries])

    return fit


def test_either_may_clip_and_both_equal_torch(fit):
    expected = fit(torch.optim.AdamW, gradient_clip_val=1.0)

    def error(moments):
        return (moments - expected).norm() / expected.norm()

    assert error(fit()) < 0.01
    assert error(fit(fusedopt.AdamW, gradient_clip_val=1.0)) < 0.01
    assert error(fit(partial(fusedopt.AdamW, max_grad_norm=None))) > 1
