"""State and gradients stay on the host under the Trainer, Accelerate and Lightning.

Without a GPU the meta device stands for one: state that was moved there could not be loaded.
"""

import gc

import pytest
import torch

import fusedopt
from fusedopt._base.backward.parking import parker
from optimizers.memory import late_link

OFFLOAD = "fusedopt_adamw_offload"
pytestmark = pytest.mark.needs_torch(2, 1)


def moments(optimizer):
    entries = optimizer.state.values()
    return torch.cat([entry["exp_avg"].flatten().cpu() for entry in entries])


def error(ours, expected):
    return (ours - expected).norm() / expected.norm()


def gpu_bytes_taken_by(action):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


def stepped(model, **options):
    optimizer = fusedopt.AdamW(model.parameters(), **options)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize("limit", [0.1, 0.0])
def test_the_step_clips_parked_gradients_and_the_trainer_leaves_them_alone(
    named_trainer, device, monkeypatch, limit
):
    if device == "cpu":
        monkeypatch.setattr(parker, "Link", late_link.with_fresh_counts())
    settings = {"max_grad_norm": limit, "gradient_accumulation_steps": 2, "steps": 2}
    theirs = named_trainer("adamw_torch", **settings)
    theirs.train()

    ours = named_trainer(OFFLOAD, optim_args="state_dtype=float32", **settings)
    monkeypatch.delattr(type(ours.accelerator), "clip_grad_norm_")
    optimizer, parked = ours.create_optimizer(), []
    garage = optimizer._follower._parker._garage
    optimizer.register_step_pre_hook(
        lambda *_: parked.extend(map(garage.parked, ours.model.parameters()))
    )
    ours.train()
    assert parked
    assert all(parked)
    assert error(moments(optimizer), moments(theirs.optimizer)) < 0.01
    assert "clip_grad_norm_" not in vars(ours.accelerator)


@pytest.mark.parametrize("limit", [pytest.param(0.0, marks=pytest.mark.slow), 0.5])
def test_the_arguments_limit_wins_over_a_checkpoints(named_trainer, limit):
    named_trainer(OFFLOAD, "first", optim_args="max_grad_norm=0.01").train()

    def resumed(name, folder):
        trainer = named_trainer(name, max_grad_norm=limit, optim_args="state_dtype=float32")
        trainer.train(resume_from_checkpoint=folder)
        return moments(trainer.optimizer)

    ours = resumed(OFFLOAD, "first/checkpoint-2")
    saved = torch.load(file := "first/checkpoint-2/optimizer.pt")
    for group in saved["param_groups"]:
        assert group["max_grad_norm"] == 0.01
        group["max_grad_norm"] = None
    torch.save(saved, file)
    expected = resumed("fusedopt_adamw", "first/checkpoint-2")
    assert error(ours, expected) < 0.01


def test_a_resume_on_several_ranks_reads_the_state_on_the_host(named_trainer, device, monkeypatch):
    named_trainer(OFFLOAD, "first", steps=2).train()
    trainer = named_trainer(OFFLOAD, steps=2)
    trainer.create_optimizer_and_scheduler(2)
    monkeypatch.setattr(type(trainer.args), "world_size", 2)
    load = torch.load

    def resume():
        trainer._load_optimizer_and_scheduler("first/checkpoint-1")

    if device == "cuda":  # Each parameter has its count there, in a block of 512 bytes.
        assert gpu_bytes_taken_by(resume) < trainer.model.num_parameters() / 2
    else:
        monkeypatch.setattr(type(trainer.args), "device", torch.device("meta"))
        resume()
    assert torch.load is load
    assert {entry["exp_avg_codes"].is_cpu for entry in trainer.optimizer.state.values()} == {True}


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_trainer_never_holds_the_state_or_the_gradients_on_the_gpu(named_trainer, device):
    def peak(resume_from=None, **settings):
        trainer = named_trainer(
            OFFLOAD, dtype=torch.bfloat16, gradient_accumulation_steps=2, **settings
        )
        widths = [64, *[4096] * 49, 64]
        trainer.model.transformer.h[0].mlp = torch.nn.Sequential(
            *(
                torch.nn.Linear(*pair, device=device, dtype=torch.bfloat16)
                for pair in zip(widths, widths[1:])
            )
        )
        return gpu_bytes_taken_by(lambda: trainer.train(resume_from))

    # The gradients take 1.6 GB and the state 2.5 GB.
    assert peak(steps=2, save_steps=2) < 1.2e9
    assert peak("output/checkpoint-2", steps=3, save_strategy="no") < 1.2e9


def test_accelerate_leaves_host_state_where_it_is(device):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=device == "cpu")
    model = torch.nn.Linear(512, 512, device=device)
    optimizer = stepped(model, state_device="cpu")
    before = moments(optimizer)
    if device == "cuda":
        assert gpu_bytes_taken_by(lambda: accelerator.prepare(optimizer)) < 100_000
    else:
        accelerate.PartialState().device = torch.device("meta")
        accelerator.prepare(optimizer)
    assert torch.equal(moments(optimizer), before)
    assert accelerator.prepare(torch.optim.AdamW(model.parameters())).device_placement


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_leaves_host_state_where_it_is(device, package):
    strategies = pytest.importorskip(f"{package}.strategies")
    target = torch.device("meta" if device == "cpu" else "cuda")
    model = torch.nn.Linear(8, 8, device=device)
    saved = {"optimizer_states": [stepped(model).state_dict()] * 2}
    strategy = strategies.SingleDeviceStrategy(target)
    strategy.optimizers = [
        fusedopt.AdamW(model.parameters(), state_device=d) for d in ("cpu", None)
    ]
    strategy.load_optimizer_state_dict(saved)
    places = [each.state[model.weight]["exp_avg"].device.type for each in strategy.optimizers]
    assert places == ["cpu", target.type]


@pytest.mark.gpu
def test_lightning_resumes_without_room_for_the_state_on_the_gpu(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4096, 4096)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            torch.cuda.reset_peak_memory_stats()
            self.before = torch.cuda.memory_allocated()
            return fusedopt.AdamW(self.parameters(), state_device="cpu")

        def on_train_start(self):
            self.taken = torch.cuda.max_memory_allocated() - self.before

    def fit(steps, **options):
        trainer = lightning.Trainer(accelerator="cuda", devices=1, max_steps=steps, barebones=True)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 4096)), **options)
        return trainer

    fit(1).save_checkpoint(tmp_path / "saved.ckpt")
    resumed = fit(2, ckpt_path=tmp_path / "saved.ckpt")
    assert resumed.lightning_module.taken < 1e6  # The state has 134 MB.
    assert {entry["step"].item() for entry in resumed.optimizers[0].state.values()} == {2}
