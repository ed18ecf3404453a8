"""Float32 weights go in and come out through the wrappers that frameworks hand to their users."""

import pytest
import torch

import fusedopt
from optimizers.access.recipes import Tied
from runs import assert_same_values


def assert_has_the_masters(weights, model, optimizer):
    masters = dict(
        zip((p for g in optimizer.param_groups for p in g["params"]), optimizer.master_params())
    )
    assert any(not torch.equal(master, param.float()) for param, master in masters.items())
    for name, param in model.named_parameters():
        assert_same_values(weights[name], masters[param])


def test_the_trainer_starts_from_float32_weights_and_saves_them(named_trainer, tmp_path):
    trainer = named_trainer("fusedopt_adamw", steps=2, optim_args="master_weights=True")
    start = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    trainer.model.bfloat16()
    trainer.create_optimizer()
    fusedopt.load_float32_state_dict(trainer.model, trainer.optimizer, start)
    seen = []
    trainer.optimizer.register_step_pre_hook(
        lambda *_: seen.append(fusedopt.float32_state_dict(trainer.model, trainer.optimizer))
    )
    trainer.train()
    assert_same_values(seen[0], start)

    weights = fusedopt.float32_state_dict(trainer.model, trainer.optimizer)
    assert_has_the_masters(weights, trainer.model, trainer.optimizer.optimizer)
    trainer.model.save_pretrained(tmp_path / "wide", state_dict=dict(weights))
    saved = type(trainer.model).from_pretrained(tmp_path / "wide", dtype=torch.float32)
    assert_same_values(saved.state_dict(), weights)


def test_fabric(device):
    lightning = pytest.importorskip("lightning")
    fabric = lightning.Fabric(accelerator=device, devices=1)
    model, weights = Tied().bfloat16(), Tied().state_dict()
    params = model.requires_grad_().parameters()
    optimizer = fusedopt.AdamW(params, master_weights=True, ema_decay=0.5)
    model, optimizer = fabric.setup(model, optimizer)
    fusedopt.load_float32_state_dict(model, optimizer, weights)
    assert_same_values(
        fusedopt.float32_state_dict(model, optimizer)["head.bias"], weights["head.bias"]
    )
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
        optimizer.step()


def test_a_lightning_modules_own_optimizer():
    lightning = pytest.importorskip("lightning")
    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Tied().bfloat16().requires_grad_()

        def configure_optimizers(self):
            return fusedopt.AdamW(self.parameters(), master_weights=True)

        def training_step(self, tokens):
            return self.net(tokens)

        def on_train_end(self):
            wrapper = self.optimizers()
            assert wrapper is not self.trainer.optimizers[0]
            seen.append(fusedopt.float32_state_dict(self, wrapper))
            seen.append(wrapper.get_state(self.net.head.bias))

    model = Module()
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, barebones=True)
    trainer.fit(model, iter([torch.arange(8)] * 2))
    assert_has_the_masters(seen[0], model, trainer.optimizers[0])
    assert seen[1]["step"] == 2
