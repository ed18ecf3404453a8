"""Hugging Face's Trainer picks its own device, so these run on a GPU where there is one."""

import pytest
import torch

import fusedopt


@pytest.fixture
def make_trainer(example):
    make_trainer = example("with_trainer", needs="transformers").make_trainer
    yield make_trainer
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def losses(trainer, **options):
    trainer.train(**options)
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def test_trains_as_with_torchs_adamw(make_trainer, switch_to_torch):
    trainer = make_trainer(steps=10)
    ours = losses(trainer)
    assert type(trainer.optimizer.optimizer) is fusedopt.AdamW
    assert ours[-1] < 0.8 * ours[0]
    switch_to_torch()
    assert ours == pytest.approx(losses(make_trainer(steps=10)), rel=1e-4)


def test_resumes_bf16_weights_with_their_master_bits(make_trainer):
    def in_bfloat16(folder):
        trainer = make_trainer(folder, steps=4)
        trainer.model.bfloat16()
        trainer.optimizer_cls_and_kwargs[1]["master_weights"] = True
        return trainer

    first, second = in_bfloat16("first"), in_bfloat16("second")
    first.train()
    second.train(resume_from_checkpoint="first/checkpoint-2")
    ours, theirs = (each.optimizer.optimizer.master_params() for each in (second, first))
    assert any(not torch.equal(weight, weight.bfloat16().float()) for weight in ours)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
