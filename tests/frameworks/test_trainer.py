"""Training through `for_trainer`. The Trainer picks its device: a GPU where there is one."""

import pytest
import torch

import fusedopt

SETTINGS = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.5}


@pytest.fixture
def make_trainer(example):
    script = example("with_trainer", needs="transformers")

    def make(*args, **settings):
        trainer = script.make_trainer(*args, **{**settings, "optim": "adamw_torch"})
        trainer.optimizer_cls_and_kwargs = fusedopt.for_trainer(trainer.args)
        return trainer

    return make


def losses(trainer, **options):
    trainer.train(**options)
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def test_trains_as_with_the_trainers_own_adamw(make_trainer):
    trainer = make_trainer(steps=10, **SETTINGS)
    ours = losses(trainer)
    assert type(trainer.optimizer.optimizer) is fusedopt.AdamW
    assert ours[-1] < 0.9 * ours[0]
    theirs = make_trainer(steps=10, **SETTINGS)
    theirs.optimizer_cls_and_kwargs = None
    assert ours == pytest.approx(losses(theirs), rel=1e-4)
    assert type(theirs.optimizer.optimizer) is torch.optim.AdamW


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


@pytest.mark.parametrize("name", ["Adam", "LAMB", "Lion", "Adagrad"])
def test_every_rule_trains_with_the_trainers_groups(make_trainer, name):
    trainer = make_trainer(steps=3, weight_decay=1e-3)
    trainer.optimizer_cls_and_kwargs = fusedopt.for_trainer(trainer.args, name)
    first, *_, last = losses(trainer)
    assert last < first
    optimizer = trainer.optimizer.optimizer
    assert type(optimizer) is getattr(fusedopt, name)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [1e-3, 0]
    assert {group["initial_lr"] for group in optimizer.param_groups} == {3e-3}


def test_a_group_may_be_empty_as_with_adapters(make_trainer):
    trainer = make_trainer(steps=3, optim_args="state_dtype=int8", gradient_accumulation_steps=2)
    for param in trainer.model.parameters():
        param.requires_grad_(param.dim() > 1)
    first, *_, last = losses(trainer)
    assert last < first
    assert trainer.optimizer.param_groups[1]["params"] == []
    assert all("exp_avg_codes" in entry for entry in trainer.optimizer.state.values())


def test_the_leanest_recipe_trains_and_resumes_as_the_plain_step(make_trainer):
    def train(folder, optim_args, **options):
        state = "state_dtype=int8, master_weights=true, master_bits=24, "
        trainer = make_trainer(folder, steps=4, max_grad_norm=0, optim_args=state + optim_args)
        trainer.model.bfloat16()
        trainer.train(**options)
        norms = [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]
        return list(trainer.model.parameters()), norms

    lean = "step_in_backward=true, state_device=cpu"
    expected, _ = train("plain", "")
    weights, norms = train("lean", lean)
    assert set(norms) == {0}  # No gradient outlives the backward pass.
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    resumed, _ = train("resumed", lean, resume_from_checkpoint="lean/checkpoint-2")
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
