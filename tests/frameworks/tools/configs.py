"""Each tool's command and config for the same short run, with its model and its data."""

import json
from typing import NamedTuple

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = "./model"
STEPS = 4
FACTS = {
    "What is a wheel?": "A wheel is a package that was built ahead of time.",
    "What does offload save?": "It saves the memory of the GPU, and takes the host's.",
    "Why clip gradients?": "So that one bad batch cannot throw the weights far.",
    "What is a master weight?": "It is a precise copy of a weight that is stored narrowly.",
}


class Tool(NamedTuple):
    package: str
    command: list  # The config's file comes last.
    key: str  # The one line that changes.
    config: dict
    full: dict
    lora: dict


_RUN = {
    "output_dir": "output",
    "max_steps": STEPS,
    "save_steps": STEPS,
    "logging_steps": 1,
    "gradient_accumulation_steps": 2,
    "weight_decay": 0.01,
    "seed": 0,
}
_TRAINER = {**_RUN, "per_device_train_batch_size": 1, "report_to": "none", "use_cpu": True}
_FULL, _LORA = {"learning_rate": 5e-5}, {"learning_rate": 1e-3}


def _trl(method, file, full=_FULL):
    data = [{"path": "json", "data_files": file, "split": "train"}]
    config = {**_TRAINER, "model_name_or_path": MODEL, "datasets": data, "bf16": False}
    config["gradient_checkpointing"] = False
    command = ["trl", method, "--config"]
    lora = {**_LORA, "use_peft": True, "dtype": "float32"}
    return Tool("trl", command, "optim", config, {**full, "dtype": "float32"}, lora)


TOOLS = {
    "trl-sft": _trl("sft", "chats.jsonl"),
    "trl-dpo": _trl("dpo", "pairs.jsonl", {"learning_rate": 2e-6}),
    "llamafactory": Tool(
        "llamafactory",
        ["llamafactory-cli", "train"],
        "optim",
        {
            **_TRAINER,
            **{"model_name_or_path": MODEL, "stage": "sft", "do_train": True, "template": "chatml"},
            **{"dataset": "facts", "dataset_dir": ".", "disable_gradient_checkpointing": True},
        },
        {**_FULL, "finetuning_type": "full"},
        {**_LORA, "finetuning_type": "lora"},
    ),
    "axolotl": Tool(
        "axolotl",
        ["axolotl", "train", "--launcher", "python"],
        "optimizer",
        {
            **_RUN,
            **{"base_model": MODEL, "micro_batch_size": 1, "sequence_len": 256, "bf16": False},
            **{"datasets": [{"path": "chats.jsonl", "type": "chat_template"}], "warmup_steps": 0},
            **{"dataset_num_proc": 1, "max_grad_norm": 1.0},
        },
        _FULL,
        {
            **_LORA,
            **{"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True},
            **{f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")},  # They need a GPU.
            "peft_init_lora_weights": "olora",  # The usual ones are drawn before a seed is set.
        },
    ),
    "ms-swift": Tool(
        "ms-swift",
        ["swift", "sft"],
        "optim",
        {
            **_TRAINER,
            **{"model": MODEL, "use_hf": True, "model_type": "llama", "template": "chatml"},
            **{"dataset": "chats.jsonl", "torch_dtype": "float32", "check_model": False},
            **{"gradient_checkpointing": False, "dataloader_num_workers": 0},
        },
        {**_FULL, "tuner_type": "full"},
        {**_LORA, "tuner_type": "lora"},
    ),
}


def write_model(folder):
    """In float32, or LLaMA-Factory keeps a frozen model in bf16, whose rounding swamps any gap."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    AutoModelForCausalLM.from_pretrained(PRETRAINED).float().save_pretrained(folder / MODEL)
    AutoTokenizer.from_pretrained(PRETRAINED).save_pretrained(folder / MODEL)


def write_data(folder):
    def turn(role, content):
        return [{"role": role, "content": content}]

    rows = {"chats": [], "pairs": [], "facts": []}
    for question, answer in FACTS.items():
        prompt, chosen = turn("user", question), turn("assistant", answer)
        rejected = turn("assistant", "I have no idea.")
        rows["chats"].append({"messages": prompt + chosen})
        rows["pairs"].append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        rows["facts"].append({"instruction": question, "input": "", "output": answer})
    for name, lines in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "dataset_info.json").write_text(json.dumps({"facts": {"file_name": "facts.jsonl"}}))
