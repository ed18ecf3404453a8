"""fusedopt's names as the Trainer's `optim`, beside its own adamw_torch."""

import copy
import pickle
import pickletools
import zipfile

import pytest
import torch

import fusedopt
from fusedopt.transformers._names import choices

transformers = pytest.importorskip(
    "transformers", reason="needs the packages in requirements/frameworks.txt"
)
fusedopt.transformers.enable()

ADAMW = ["fusedopt_adamw", "fusedopt_adamw_8bit", "fusedopt_adamw_offload"]
SETTINGS = {
    **{"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.5},
    **{"gradient_accumulation_steps": 2, "warmup_steps": 1, "lr_scheduler_type": "cosine"},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line and "loss" in line]


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def chosen(tmp_path, optim, **fields):
    arguments = transformers.TrainingArguments(tmp_path, optim=optim, report_to=[], **fields)
    return transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)


def assert_same_log(ours, theirs, tolerance):
    assert logged(ours, "learning_rate") == logged(theirs, "learning_rate")
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), rel=tolerance)
    norms = [torch.tensor(logged(each, "grad_norm")) for each in (ours, theirs)]
    norms = [each.nan_to_num(nan=torch.inf, posinf=torch.inf) for each in norms]
    torch.testing.assert_close(*norms, rtol=10 * tolerance, atol=0)


@pytest.mark.parametrize("limit", [0.1, slow(0.0)])
@pytest.mark.parametrize("name", ADAMW)
def test_the_log_is_adamw_torchs(named_trainer, name, limit):
    ours = trained(named_trainer(name, max_grad_norm=limit, **SETTINGS))
    theirs = trained(named_trainer("adamw_torch", max_grad_norm=limit, **SETTINGS))
    assert type(ours.optimizer.optimizer) is fusedopt.AdamW
    assert type(theirs.optimizer.optimizer) is torch.optim.AdamW
    assert [group["weight_decay"] for group in ours.optimizer.param_groups] == [0.5, 0]
    assert_same_log(ours, theirs, 1e-4 if name == "fusedopt_adamw" else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAMW)
def test_bf16_weights_follow_float32_ones(named_trainer, name):
    ours = trained(named_trainer(name, dtype=torch.bfloat16, bf16=True, **SETTINGS))
    assert_same_log(ours, trained(named_trainer("adamw_torch", bf16=True, **SETTINGS)), 5e-3)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        slow("fusedopt_adamw", torch.float32),
        slow("fusedopt_adamw_offload", torch.float32),
        slow("fusedopt_adamw_offload", torch.float16),
        ("fusedopt_adamw_8bit", torch.float16),
    ],
)
def test_an_overflow_in_fp16_holds_the_schedule_back(named_trainer, device, name, dtype):
    def train(name, dtype):
        trainer = named_trainer(name, dtype=dtype, fp16=device == "cuda", **SETTINGS)
        accelerator = trainer.accelerator
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"  # For the CPU.
        # The first step overflows, and the scale then falls to one that works.
        accelerator.scaler = torch.amp.GradScaler(device, 2.0**40, backoff_factor=2.0**-30)
        return trained(trainer)

    ours = train(name, dtype)
    assert {entry["step"].item() for entry in ours.optimizer.state.values()} == {3}
    assert ours.lr_scheduler.last_epoch == 3
    assert_same_log(ours, train("adamw_torch", torch.float32), 2e-3)


@pytest.mark.parametrize("name", [slow(ADAMW[0]), slow(ADAMW[1]), ADAMW[2]])
def test_a_resumed_run_ends_with_the_same_bits(named_trainer, name):
    first = trained(named_trainer(name, "first", dtype=torch.bfloat16))
    second = named_trainer(name, "second", dtype=torch.bfloat16)
    second.train(resume_from_checkpoint="first/checkpoint-2")
    ours, theirs = (each.optimizer.optimizer.master_params() for each in (second, first))
    assert any(not torch.equal(weight, weight.bfloat16().float()) for weight in ours)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    with zipfile.ZipFile("first/checkpoint-2/training_args.bin") as file:
        [data] = (file.read(each) for each in file.namelist() if each.endswith("data.pkl"))
    texts = [text for _, text, _ in pickletools.genops(data) if "fusedopt" in str(text)]
    assert set(texts) == {name}
    assert type(pickle.loads(data).optim) is str


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("adamw_torch", "fusedopt_adamw_offload", "exp_avg_codes"),
        ("fusedopt_adamw_offload", "fusedopt_adamw", "exp_avg"),
        ("fusedopt_adamw", "adamw_torch", "exp_avg"),
    ],
)
def test_the_name_may_change_at_a_resume(named_trainer, old, new, key):
    first = trained(named_trainer(old, "first"))
    second = trained(named_trainer(new, "second"), resume_from_checkpoint="first/checkpoint-2")
    assert all(key in entry for entry in second.optimizer.state.values())
    assert_same_log(second, first, 1e-3)


def test_float32_adapters_train_beside_frozen_bf16_weights(named_trainer):
    def train(name):
        trainer = named_trainer(name, dtype=torch.bfloat16, bf16=True)
        trainer.model.requires_grad_(False)
        trainer.model.transformer.h[-1].mlp.c_fc.float().weight.requires_grad_()
        return trained(trainer)

    ours = train("fusedopt_adamw_offload")
    assert len(ours.optimizer.state) == 1
    assert_same_log(ours, train("adamw_torch"), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(choices().keys() - set(ADAMW)))
def test_every_other_name_trains(named_trainer, name):
    trainer = trained(named_trainer(name, dtype=torch.bfloat16, weight_decay=1e-3, steps=6))
    assert type(trainer.optimizer.optimizer).__name__.lower() == name.split("_")[1]
    assert logged(trainer, "loss")[-1] < logged(trainer, "loss")[0]


def test_muons_names_keep_the_embeddings_with_adamw(named_trainer):
    trainer = trained(named_trainer("fusedopt_muon_8bit", weight_decay=0.1, adam_beta2=0.98))
    assert logged(trainer, "loss")[-1] < logged(trainer, "loss")[0]
    assert type(trainer.optimizer.optimizer) is fusedopt.Muon
    group_of = {p: group for group in trainer.optimizer.param_groups for p in group["params"]}
    body = trainer.model.transformer
    hidden, table, norm = (group_of[m.weight] for m in (body.h[0].mlp.c_fc, body.wte, body.ln_f))
    assert (hidden.get("use_muon", True), hidden["adjust_lr_fn"]) == (True, "match_rms_adamw")
    assert (table["use_muon"], table["betas"], table["eps"]) == (False, (0.9, 0.98), 1e-8)
    assert [group["weight_decay"] for group in (hidden, table, norm)] == [0.1, 0.1, 0]
    with pytest.raises(ValueError, match="has to see the model"):
        fusedopt.for_trainer(trainer.args, "Muon")
    kind, options = fusedopt.for_trainer(trainer.args, "Muon", model=trainer.model)
    assert len(kind([{"params": list(trainer.model.parameters())}], **options).param_groups) == 2


def test_the_names_follow_from_the_exported_classes(monkeypatch):
    assert {"fusedopt_lamb_offload", "fusedopt_lion_8bit", "fusedopt_sgd"} < choices().keys()
    monkeypatch.setitem(vars(fusedopt), "New", type("New", (fusedopt.Lion,), {}))
    monkeypatch.setattr(fusedopt, "__all__", [*fusedopt.__all__, "New"])
    added = choices.__wrapped__().keys() - choices().keys()
    assert added == {"fusedopt_new", "fusedopt_new_8bit", "fusedopt_new_offload"}


def test_a_name_is_for_trainer_with_its_options(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], optim_args="seed=3")
    expected = fusedopt.for_trainer(
        arguments, "LAMB", state_dtype="int8", master_weights=True, master_bits=24
    )
    assert chosen(tmp_path, "fusedopt_lamb_8bit", optim_args="seed=3") == expected


def test_optim_args_win_over_the_name(tmp_path):
    text = "state_dtype=bf16, master_weights=false, betas=(0.8, 0.9)"
    kind, options = chosen(tmp_path, "fusedopt_adamw_offload", optim_args=text)
    optimizer = kind([weight := torch.ones(4, dtype=torch.bfloat16)], **options)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert optimizer.state[weight].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert (options["betas"], options["grad_device"]) == ((0.8, 0.9), "cpu")


def test_a_misspelt_name_gets_the_list(tmp_path):
    with pytest.raises(ValueError, match=r"fusedopt_adamw8bit .*adamw_torch.*fusedopt_adamw_8bit"):
        chosen(tmp_path, "fusedopt_adamw8bit")


def test_a_command_line_takes_a_name_and_gives_it_back(tmp_path):
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    line = ["--output_dir", str(tmp_path), "--optim", "fusedopt_adamw_8bit"]
    [arguments] = parser.parse_args_into_dataclasses(line)
    assert '"optim": "fusedopt_adamw_8bit"' in arguments.to_json_string()
    kind, options = transformers.Trainer.get_optimizer_cls_and_kwargs(copy.deepcopy(arguments))
    assert (kind, options["state_dtype"]) == (fusedopt.AdamW, "int8")


def test_deepspeeds_own_optimizer_may_not_replace_the_name(named_trainer):
    from accelerate.utils import DeepSpeedPlugin

    trainer = named_trainer("fusedopt_adamw_8bit")
    config = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}}
    trainer.args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=config)
    with pytest.raises(ValueError, match='has an "optimizer" block'):
        trainer.train()
