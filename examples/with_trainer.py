"""Hugging Face's Trainer with fusedopt: python examples/with_trainer.py"""

from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import fusedopt


def make_trainer(output_dir: str = "trainer-output", steps: int = 60) -> Trainer:
    set_seed(0)
    config = GPT2Config(
        vocab_size=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    excerpts = torch.tensor(list(topics["types"].encode())).unfold(0, 64, 64)
    return Trainer(
        GPT2LMHeadModel(config),
        # The Trainer takes the gradients' norm for its log in any case, so let it clip too.
        TrainingArguments(output_dir, max_steps=steps, logging_steps=0.1, save_steps=0.5),
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in excerpts],
        # Given a class, the Trainer still exempts biases and norms from weight decay. It takes
        # the decay from TrainingArguments, and everything else from here.
        optimizer_cls_and_kwargs=(fusedopt.AdamW, {"lr": 3e-3}),
    )


if __name__ == "__main__":
    make_trainer().train()
