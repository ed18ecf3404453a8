"""The step inside backward, under Accelerate and Lightning. test_trainer.py has the Trainer."""

from contextlib import nullcontext

import pytest
import torch

import fusedopt
from runs import assert_same

BATCHES = torch.randint(256, (4, 2, 17), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def accelerated(example, device):
    gpt = example("gpt", needs="accelerate")
    from accelerate import Accelerator

    def train(in_backward, **settings):
        accelerator = Accelerator(cpu=device == "cpu", **settings)
        torch.manual_seed(0)
        model = gpt.GPT(gpt.SIZES["tiny"]).to(accelerator.device)
        ours = fusedopt.AdamW(model.parameters(), step_in_backward=in_backward)
        model, optimizer = accelerator.prepare(model, ours)
        for tokens in BATCHES.to(accelerator.device):
            with accelerator.accumulate(model):
                is_last = accelerator.sync_gradients
                with nullcontext() if is_last else ours.accumulating():
                    accelerator.backward(model(tokens))
                assert (model.norm.weight.grad is None) == (in_backward and is_last)
                optimizer.step()
                optimizer.zero_grad()
        return list(model.parameters())

    return train


@pytest.mark.parametrize("steps", [1, 2])
def test_accelerate_gives_the_plain_steps_weights(accelerated, steps):
    assert_same(*(accelerated(mode, gradient_accumulation_steps=steps) for mode in (True, False)))


@pytest.fixture
def fit(example, device):
    with_lightning = example("with_lightning", needs="lightning")
    from lightning.pytorch import Trainer

    def fit(in_backward, accumulates=True, **settings):
        class Model(with_lightning.LanguageModel):
            def configure_optimizers(self):
                return fusedopt.AdamW(self.parameters(), step_in_backward=in_backward)

            def backward(self, loss):
                [optimizer] = self.trainer.optimizers
                waits = accumulates and self.trainer.fit_loop._should_accumulate()
                with optimizer.accumulating() if waits else nullcontext():
                    loss.backward()

        torch.manual_seed(0)
        model = Model()
        trainer = Trainer(accelerator=device, devices=1, max_steps=2, barebones=True, **settings)
        trainer.fit(model)
        return list(model.parameters())

    return fit


@pytest.mark.parametrize("batches", [1, 2])
def test_lightning_gives_the_plain_steps_weights(fit, batches):
    assert_same(*(fit(mode, accumulate_grad_batches=batches) for mode in (True, False)))


def test_lightnings_own_accumulation_is_refused(fit):
    with pytest.raises(RuntimeError, match=r"optimizer\.accumulating"):
        fit(True, accumulates=False, accumulate_grad_batches=2)


def test_lightnings_scaler_is_refused(fit, device):
    from lightning.pytorch.plugins import MixedPrecision

    precision = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
    with pytest.raises(RuntimeError, match="cannot serve a GradScaler"):
        fit(True, plugins=precision)


def test_lightnings_clipping_is_refused(fit):
    with pytest.raises(RuntimeError, match="Set gradient_clip_val=None"):
        fit(True, gradient_clip_val=1.0)


def test_the_trainers_clipping_is_refused_for_an_optimizer_made_by_hand(example):
    trainer = example("with_trainer", needs="transformers").make_trainer(steps=2, max_grad_norm=1.0)
    trainer.optimizer_cls_and_kwargs = fusedopt.AdamW, {"step_in_backward": True}
    with pytest.raises(RuntimeError, match=r"Set TrainingArguments\(max_grad_norm=0\)"):
        trainer.train()
