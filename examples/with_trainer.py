"""Hugging Face's Trainer with fusedopt: python examples/with_trainer.py"""

from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import fusedopt

# Or once for the whole environment: python -m fusedopt.transformers enable
fusedopt.transformers.enable()


def make_trainer(output_dir: str = "trainer-output", steps: int = 60, **more: Any) -> Trainer:
    set_seed(0)
    config = GPT2Config(
        vocab_size=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    excerpts = torch.tensor(list(topics["types"].encode())).unfold(0, 64, 64)
    # The name takes the rate, betas, eps, weight decay and optim_args from the arguments.
    settings = {"optim": "fusedopt_adamw", "logging_steps": 0.1, "save_steps": 0.5, **more}
    return Trainer(
        GPT2LMHeadModel(config),
        TrainingArguments(output_dir, max_steps=steps, learning_rate=3e-3, **settings),
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in excerpts],
    )


if __name__ == "__main__":
    make_trainer().train()
