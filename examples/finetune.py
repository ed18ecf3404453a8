"""Fine-tunes every weight of a Hugging Face language model, in as little GPU memory as can be.

    python examples/finetune.py distilbert/distilgpt2 --text book.txt --output tuned

The weights are bf16 with a byte more for the optimizer, the moments have 8 bits, and the state and
the gradients are kept on the host. Gradients are accumulated and clipped as usual. docs/memory.md
says what fits on which card.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import fusedopt

HELD_OUT = 4  # Excerpts that are kept from training, to measure the loss on.


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {options.text} as UTF-8 text: {error}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {options.model} as a causal language model: {error}")

    length = min(options.length, getattr(model.config, "max_position_embeddings", options.length))
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < (needed := (HELD_OUT + 1) * length):
        sys.exit(f"the text has {len(tokens)} tokens, and --length {length} needs {needed}")
    excerpts = [{"input_ids": each, "labels": each} for each in tokens.unfold(0, length, length)]

    fusedopt.transformers.enable()
    with tempfile.TemporaryDirectory() as scratch:
        training_args = TrainingArguments(
            scratch,
            optim="fusedopt_adamw_offload" if options.state_on_host else "fusedopt_adamw_8bit",
            max_steps=options.steps,
            learning_rate=options.lr,
            per_device_train_batch_size=options.batch_size,
            per_device_eval_batch_size=options.batch_size,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            gradient_accumulation_steps=options.passes,
            max_grad_norm=1.0,
            logging_steps=0.1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=False,
        )
        trainer = Trainer(
            model,
            training_args,
            train_dataset=excerpts[HELD_OUT:],
            eval_dataset=excerpts[:HELD_OUT],
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]

    print(f"The loss on held-out text went from {before:.3f} to {after:.3f}")
    if torch.cuda.is_available():
        print(f"It took {torch.cuda.max_memory_allocated() / 1e9:.1f} GB of GPU memory")
    if options.output:
        trainer.save_model(str(options.output))
        tokenizer.save_pretrained(options.output)
        print(f"The model is in {options.output}")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's documentation)")
    parser.add_argument("--output", type=Path, help="a new or empty folder to save the model in")
    parser.add_argument(
        "--state-on-host",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="with the gradients. Without, a model that fits trains faster",
    )
    parser.add_argument("--steps", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--passes", type=int, default=4, help="in a step (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--length", type=int, default=1024, help="in tokens (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=2e-5, help="default: %(default)s")

    options = parser.parse_args(arguments)
    counts = options.steps, options.passes, options.batch_size, options.length - 1
    if min(counts) < 1 or not options.lr > 0:
        parser.error("--steps, --passes, --batch-size and --lr must be above 0, --length above 1")
    output = options.output
    if output:
        try:  # Now, since a folder that cannot be made would cost the whole run.
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--output: {error}")
        if any(output.iterdir()):
            parser.error(f"--output: {output} is not empty")
    return options


if __name__ == "__main__":
    main()
