"""What `for_trainer` makes of real TrainingArguments. test_trainer.py trains with the result."""

import subprocess
import sys

import pytest
import torch

import fusedopt

transformers = pytest.importorskip(
    "transformers", reason="needs the packages in requirements/frameworks.txt"
)


@pytest.fixture
def arguments(tmp_path):
    def make(**fields):
        made = transformers.TrainingArguments(tmp_path, report_to=[])
        vars(made).update(fields)  # Its constructor wants hardware and packages for some.
        return made

    return make


def test_each_rule_takes_the_settings_that_it_has(arguments):
    args = arguments(learning_rate=0.1, adam_beta1=0.5, adam_epsilon=1e-3, weight_decay=0.2)
    common = {"lr": 0.1, "weight_decay": 0.2, "max_grad_norm": None}
    betas, eps = {"betas": (0.5, 0.999)}, {"eps": 1e-3}
    assert fusedopt.for_trainer(args, "lamb") == (fusedopt.LAMB, common | betas | eps)
    with pytest.warns(UserWarning, match="Lion has no eps, so adam_epsilon has no effect"):
        assert fusedopt.for_trainer(args, "Lion") == (fusedopt.Lion, common | betas)
    with pytest.warns(UserWarning, match="Adagrad has no betas, so adam_beta1 has no effect"):
        assert fusedopt.for_trainer(args, "Adagrad") == (fusedopt.Adagrad, common | eps)


@pytest.mark.filterwarnings("error::UserWarning:.*test_for_trainer")
def test_options_come_before_the_trainers_settings(arguments):
    _, options = fusedopt.for_trainer(arguments(), "Lion", betas=(0.9, 0.99))
    assert options["betas"] == (0.9, 0.99)


@pytest.mark.parametrize(
    "text",
    [
        "state_dtype=int8,master_weights=True,betas=(0.9,0.95),eps=1e-6,amp_scaling=None",
        " state_dtype = torch.int8, master_weights=true, betas=[0.9, 0.95],\neps=.000001, ",
        "eps=1E-6,betas=(.9, .95),state_dtype='int8',master_weights=yes,amp_scaling=none",
        {"eps": "1e-6", "betas": [0.9, 0.95], "state_dtype": "int8", "master_weights": True},
    ],
)
def test_optim_args_as_people_type_them(arguments, text):
    clean = {"state_dtype": "int8", "master_weights": True, "betas": (0.9, 0.95), "eps": 1e-6}
    _, expected = fusedopt.for_trainer(arguments(), "AdamW", amp_scaling=None, **clean)
    _, options = fusedopt.for_trainer(arguments(optim_args=text), "AdamW")
    assert {"amp_scaling": None, **options} == expected


def test_optim_args_give_muon_its_triples_and_its_adamw_groups_their_betas(arguments):
    text = "betas=(0.8, 0.9), ns_coefficients=[(3, -4, 2), (2, -1.5, 0.5)], momentum=0.9"
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    kind, options = fusedopt.for_trainer(arguments(optim_args=text), "Muon", model=model)
    hidden, rest = kind([{"params": list(model.parameters())}], **options).param_groups
    assert (len(hidden["ns_coefficients"]), hidden["momentum"]) == (2, 0.9)
    assert rest["betas"] == (0.8, 0.9)


def test_an_option_may_be_given_twice_alike(arguments):
    args = arguments(optim_args="state_dtype=int8")
    _, options = fusedopt.for_trainer(args, "AdamW", state_dtype=torch.int8)
    assert options["state_dtype"] == torch.int8


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("betas=0.9,0.95", {}, "'0.95' where name=value belongs; a pair needs brackets"),
        ("eps=", {}, "where name=value belongs"),
        ("eps=1,eps=2", {}, "gives eps twice"),
        ("master_weights=flase", {}, "master_weights must be True or False, not 'flase'"),
        ("step_in_backward=flase", {}, "step_in_backward must be True or False"),
        ("state_dtype=int4", {}, "state_dtype must be one of"),
        ("state_dtype=int8", {"amsgrad": True}, "amsgrad has no 8-bit moments"),
        ("master_bits=24", {}, "set master_weights=True"),
        ("state_type=int8", {}, "AdamW has no option 'state_type'; it has .*state_dtype"),
        ("seed=1", {"seed": 2}, "seed is 2 in for_trainer and 1 in optim_args"),
        (None, {"weight_decay": 0.1}, r"set TrainingArguments\(weight_decay=0.1\)"),
        (None, {"name": "Adamax"}, "one of .*Adagrad.*, not 'Adamax'"),
    ],
)
def test_bad_options_are_refused_at_once(arguments, text, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fusedopt.for_trainer(arguments(optim_args=text), **options)


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"max_grad_norm": 1.0}, "max_grad_norm=0"),
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps=1"),
        ({"fp16": True}, "bf16=True in place of fp16=True"),
    ],
)
def test_step_in_backward_names_the_setting_to_change(arguments, fields, remedy):
    args = arguments(**{"max_grad_norm": 0, **fields})
    fusedopt.for_trainer(args, state_device="cpu")
    args.optim_args = "step_in_backward=true"
    with pytest.raises(ValueError, match=f"TrainingArguments needs {remedy}, since [^;]*$"):
        fusedopt.for_trainer(args)


def test_deepspeed_may_not_set_the_optimizer_aside(arguments):
    from accelerate.utils import DeepSpeedPlugin

    def with_config(**config):
        plugin = DeepSpeedPlugin(hf_ds_config={"zero_optimization": {"stage": 2}, **config})
        return arguments(deepspeed_plugin=plugin, max_grad_norm=0)

    assert fusedopt.for_trainer(with_config())[0] is fusedopt.AdamW
    with pytest.raises(ValueError, match="deepspeed=None"):
        fusedopt.for_trainer(with_config(), step_in_backward=True)
    with pytest.raises(ValueError, match='has an "optimizer" block'):
        fusedopt.for_trainer(with_config(optimizer={"type": "AdamW"}))
    offload = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    with pytest.raises(ValueError, match='add "zero_force_ds_cpu_optimizer": false'):
        fusedopt.for_trainer(with_config(**offload))
    assert fusedopt.for_trainer(with_config(**offload, zero_force_ds_cpu_optimizer=False))


def test_the_arguments_come_first():
    with pytest.raises(TypeError, match="TrainingArguments first, not str"):
        fusedopt.for_trainer("AdamW")


def test_the_name_imports_neither_torch_nor_transformers():
    script = "import sys; from fusedopt import for_trainer; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fusedopt.transformers._options" in modules
    assert not {"torch", "transformers"} & set(modules)
