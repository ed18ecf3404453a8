"""Llamas with random bf16 weights, and batches of random tokens."""

from __future__ import annotations

import argparse
import re
from typing import Any, NamedTuple

import torch


class Shape(NamedTuple):
    """The fields are those of transformers' LlamaConfig."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool

    @property
    def parameters(self) -> int:
        width = self.hidden_size
        key_width = width * self.num_key_value_heads // self.num_attention_heads
        layer = width * (2 * width + 2 * key_width + 3 * self.intermediate_size + 2)
        embeddings = 1 if self.tie_word_embeddings else 2
        return self.num_hidden_layers * layer + embeddings * self.vocab_size * width + width


MODELS = {
    "tiny": Shape(64, 128, 2, 4, 2, 256, True),
    "llama-1b": Shape(2048, 8192, 16, 32, 8, 128256, True),
    "llama-7b": Shape(4096, 11008, 32, 32, 32, 32000, False),
}


class Batch(NamedTuple):
    sequences: int
    length: int

    def __str__(self) -> str:
        return f"{self.sequences}x{self.length}"

    @classmethod
    def parse(cls, text: str) -> Batch:
        match = re.fullmatch(r"\s*(\d+)\s*[xX*\N{MULTIPLICATION SIGN}]\s*(\d+)\s*", text)
        if not match or int(match[1]) < 1 or int(match[2]) < 2:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not SEQUENCESxLENGTH, such as 2x1024, of at least 1x2"
            )
        return cls(int(match[1]), int(match[2]))

    def tokens(self, shape: Shape, device: torch.device) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.sequences)
        return torch.randint(shape.vocab_size, tuple(self), generator=generator).to(device)


def make_model(shape: Shape, device: torch.device) -> Any:
    """The weights are drawn where they will live, so the host never holds them."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config: dict[str, Any] = {**shape._asdict(), "use_cache": False}
    usual_dtype = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with device:
            model = LlamaForCausalLM(LlamaConfig(**config))
    finally:
        torch.set_default_dtype(usual_dtype)
    # Later releases of transformers have renamed it.
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model.train()
