"""Hugging Face's Trainer with fusedopt: python examples/with_trainer.py"""

from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import fusedopt


def make_trainer(output_dir: str = "trainer-output", steps: int = 60, **more: Any) -> Trainer:
    set_seed(0)
    config = GPT2Config(
        vocab_size=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    excerpts = torch.tensor(list(topics["types"].encode())).unfold(0, 64, 64)
    arguments = TrainingArguments(
        output_dir, max_steps=steps, learning_rate=3e-3, logging_steps=0.1, save_steps=0.5, **more
    )
    return Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in excerpts],
        # It takes the rate, betas, eps, weight decay and optim_args from the arguments. The Trainer
        # still clips, and exempts biases and norms from weight decay.
        optimizer_cls_and_kwargs=fusedopt.for_trainer(arguments, "AdamW"),
    )


if __name__ == "__main__":
    make_trainer().train()
