"""Run by test_sharded.py: the Trainer under FSDP2 or ZeRO, on the CPU. It asserts for itself."""

import os
import sys

import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

import fusedopt
from fusedopt._base.backward.parking import parker
from optimizers.memory import late_link


def train(optim, resume_from=None, **settings):
    AcceleratorState._reset_state(reset_partial_state=True)
    transformers.set_seed(0)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, **no_dropout)
    arguments = transformers.TrainingArguments(
        "output",
        **{"optim": optim, "use_cpu": True, "max_steps": 4, "save_steps": 2, "logging_steps": 1},
        **{"learning_rate": 1e-2, "max_grad_norm": 0.1, "gradient_accumulation_steps": 2},
        **{"report_to": [], **settings},
    )
    if "fsdp" in settings:  # Accelerate would not shard on the CPU.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (128, 8))]
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)

    class Check(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            garage = trainer.optimizer.optimizer._follower._parker._garage
            assert all(hasattr(p, "placements") and garage.parked(p) for p in model.parameters())

    if "fsdp" in settings and optim.endswith("offload"):
        trainer.add_callback(Check)
    trainer.train(resume_from)
    is_coded = {"exp_avg_codes" in entry for entry in innermost(trainer.optimizer).state.values()}
    assert is_coded == {optim != "adamw_torch"}
    return torch.tensor([[x["loss"], x["grad_norm"]] for x in trainer.state.log_history[:4]])


def innermost(optimizer):
    return innermost(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def compare(name, **settings):
    expected = train("adamw_torch", **settings)
    for resume_from in (None, "output/checkpoint-2"):
        torch.testing.assert_close(
            train(name, resume_from, **settings), expected, rtol=2e-3, atol=0
        )


fusedopt.transformers.enable()
if sys.argv[1] == "fsdp2":
    parker.Link = late_link.with_fresh_counts()
    for form in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        config = {"version": 2, "cpu_ram_efficient_loading": False, "state_dict_type": form}
        compare("fusedopt_adamw_offload", fsdp=True, fsdp_config=config)
else:
    fusedopt.deepspeed.enable()
    auto = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}
    config = {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
    compare("fusedopt_adamw_8bit", deepspeed={**dict.fromkeys(auto, "auto"), **config})
os._exit(0)  # A thread of gloo's that frees a tensor while Python shuts down aborts the process.
