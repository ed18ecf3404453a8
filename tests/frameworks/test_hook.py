"""The commands and the .pth file for transformers. What it shares is tested with DeepSpeed's."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from with_deepspeed.environment import Environment

needs_transformers = pytest.mark.skipif(
    not find_spec("transformers"), reason="needs the packages in requirements/frameworks.txt"
)
# These stand in for the two packages, to keep the tests quick.
STAND_INS = {
    "deepspeed/__init__.py": "",
    "transformers/__init__.py": "__version__ = '4.39.3'",
    "transformers/training_args.py": "",
    "transformers/trainer.py": "from . import training_args",
}
SHOW_ACTIVE = """
from fusedopt.deepspeed._hook import HOOK as one
from fusedopt.transformers._hook import HOOK as other
print(one.is_active(), other.is_active())
"""


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def command(environment, *arguments, **variables):
    return environment.run("-m", "fusedopt.transformers", *arguments, **variables).stdout


def put(environment, files):
    for name, text in files.items():
        (environment.folder / name).parent.mkdir(exist_ok=True)
        (environment.folder / name).write_text(text)


def test_enable_costs_other_programs_nothing_and_disable_leaves_nothing(environment):
    put(environment, STAND_INS)
    show = ("-c", "import sys; print(sorted(sys.modules))")
    modules, files = environment.run(*show).stdout, set(environment.site_packages.iterdir())
    assert command(environment, "status").startswith("disabled: to turn it on, run: python -m")
    assert command(environment, "enable").startswith("enabled: through ")
    assert environment.run(*show).stdout == modules
    assert command(environment, "disable").startswith("disabled: removed ")
    assert set(environment.site_packages.iterdir()) == files


@pytest.mark.parametrize("release", ["first", "second", None])
def test_it_works_beside_deepspeeds_hook_in_either_order(environment, release):
    put(environment, STAND_INS)
    command(environment, "enable")
    if release:
        saved = Path(__file__).parents[1] / "data" / f"{release}-release-hook.pth"
        shutil.copy(saved, environment.site_packages / "fusedopt_deepspeed.pth")
    else:
        environment.hook("enable")
    for order in ("deepspeed, transformers", "transformers, deepspeed"):
        assert environment.run("-c", f"import {order}{SHOW_ACTIVE}").stdout == "True True\n"


def test_the_variable_turns_off_this_hook_alone(environment):
    put(environment, STAND_INS)
    command(environment, "enable")
    environment.hook("enable")
    program = ("-c", f"import transformers, deepspeed{SHOW_ACTIVE}")
    assert environment.run(*program, FUSEDOPT_TRANSFORMERS="off").stdout == "True False\n"
    result = environment.run(*program, check=False, FUSEDOPT_TRANSFORMERS="force")
    assert "FUSEDOPT_TRANSFORMERS must be 0 or 1, not 'force'" in result.stdout


@pytest.mark.parametrize(
    ("version", "cause"),
    [("4.39.3", "the oldest release that is served is 4.40"), ("9.0.0.dev0", "OptimizerNames")],
)
def test_an_unknown_release_gets_one_message_and_works(environment, version, cause):
    put(environment, {**STAND_INS, "transformers/__init__.py": f"__version__ = {version!r}"})
    assert "takes these" not in command(environment, "enable")
    program = "import transformers.trainer; print('imported')"
    message, last = environment.run("-c", program).stdout.splitlines()
    assert message.startswith(f"fusedopt: transformers {version} is not recognized")
    assert cause in message
    assert last == "imported"


def test_enable_and_status_import_neither_torch_nor_transformers(environment):
    program = """
import sys, fusedopt
before = fusedopt.transformers.status()
fusedopt.transformers.enable()
print(before.enabled, fusedopt.transformers.status(), {"torch", "transformers"} & set(sys.modules))
"""
    expected = "False Status(enabled=True, detail='in this process only') set()\n"
    assert environment.run("-c", program).stdout == expected


TRAINING = """
import os, sys, torch, transformers

def train(optim, folder, **options):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
    arguments = transformers.TrainingArguments(
        folder, optim=optim, use_cpu=True, max_steps=4, save_steps=2, logging_steps=1,
        learning_rate=1e-2, max_grad_norm=0.1, gradient_accumulation_steps=2, report_to=[],
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (128, 8))]
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(**options)
    assert arguments.world_size == 2
    torch.distributed.barrier()
    return torch.tensor([[x["loss"], x["grad_norm"]] for x in trainer.state.log_history[:4]])

ours = train("fusedopt_adamw_offload", "ours")
torch.testing.assert_close(ours, train("adamw_torch", "theirs"), rtol=0.01, atol=0)
again = train("fusedopt_adamw_offload", "again", resume_from_checkpoint="ours/checkpoint-2")
torch.testing.assert_close(again, ours, rtol=0.01, atol=0)
os._exit(0)  # A thread of gloo's that frees a tensor while Python shuts down aborts the process.
"""


@needs_transformers
@pytest.mark.slow
def test_launched_ranks_train_and_resume_by_name_with_no_import(environment):
    assert "\n  fusedopt_adamw_8bit\n" in command(environment, "enable")
    put(environment, {"train.py": TRAINING})
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment.run(*torchrun, "train.py", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

    command(environment, "disable")
    program = """
import sys, torch
sys.modules["fusedopt"] = None
print(torch.load("ours/checkpoint-4/training_args.bin", weights_only=False).optim)
"""
    assert environment.run("-c", program).stdout.endswith("fusedopt_adamw_offload\n")
