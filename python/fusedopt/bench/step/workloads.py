"""The parameter shapes of real models."""

from __future__ import annotations

import math
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    name: str
    shapes: list[Shape]

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)


def _linear(inputs: int, outputs: int) -> list[Shape]:
    return [(outputs, inputs), (outputs,)]


def _norm(width: int) -> list[Shape]:
    return [(width,), (width,)]


def _resnet50() -> list[Shape]:
    def convolution(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), *_norm(outputs)]

    shapes, channels = convolution(3, 64, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            shapes += convolution(channels, width, 1)
            shapes += convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            if block == 0:
                shapes += convolution(channels, 4 * width, 1)
            channels = 4 * width
    return shapes + _linear(channels, 1000)


def _lora_7b() -> list[Shape]:
    rank, width, mlp = 8, 4096, 11008
    layer: list[Shape] = []
    for inputs, outputs in 4 * [(width, width)] + 2 * [(width, mlp)] + [(mlp, width)]:
        layer += [(rank, inputs), (outputs, rank)]
    return 32 * layer


def _gpt2() -> list[Shape]:
    width = 768
    attention = _norm(width) + _linear(width, 3 * width) + _linear(width, width)
    mlp = _norm(width) + _linear(width, 4 * width) + _linear(4 * width, width)
    return [(50257, width), (1024, width), *12 * (attention + mlp), *_norm(width)]


def _bert_large() -> list[Shape]:
    width = 1024
    embeddings = [(30522, width), (512, width), (2, width), *_norm(width)]
    attention = 4 * _linear(width, width) + _norm(width)
    mlp = _linear(width, 4 * width) + _linear(4 * width, width) + _norm(width)
    return embeddings + 24 * (attention + mlp) + _linear(width, width)


def _llama_1b() -> list[Shape]:
    width, key_width, mlp = 2048, 512, 8192
    layer: list[Shape] = [(width, width), (key_width, width), (key_width, width), (width, width)]
    layer += [(mlp, width), (mlp, width), (width, mlp), (width,), (width,)]
    return [(128256, width), *16 * layer, (width,)]


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("resnet50", _resnet50()),
        Workload("lora-7b", _lora_7b()),
        Workload("gpt2", _gpt2()),
        Workload("bert-large", _bert_large()),
        Workload("llama-1b", _llama_1b()),
        Workload("flat-500m", [(500_000_000,)]),
    ]
}
