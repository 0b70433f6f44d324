"""What the speed benchmarks step: real modules, and bare tensors of awkward sizes."""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import architectures
from benchmarks.models import mlp

Shapes = list[tuple[int, ...]]


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    example: Tensor  # a small input, which shows an optimizer what the model's forward pass changes


def _linear(inputs: int, outputs: int) -> Shapes:
    return [(outputs, inputs), (outputs,)]


def _transformer(symbols: int, length: int, width: int, depth: int) -> Shapes:
    norm = [(width,), (width,)]
    block = norm + _linear(width, 3 * width) + _linear(width, width)
    block += norm + _linear(width, 4 * width) + _linear(4 * width, width)
    return [(symbols, width), (length, width), *block * depth, *norm]


def _scattered(count: int, largest: int) -> Shapes:
    generator = random.Random(0)
    return [(generator.randint(1, largest),) for _ in range(count)]


_IMAGES = torch.ones(2, 3, 32, 32)
MODELS = {
    "mlp": Model(partial(mlp, 784, 128, 64, 10), torch.ones(2, 784)),
    "mobilenet": Model(architectures.mobilenet_v2, _IMAGES),
    "efficientnet": Model(architectures.efficientnet_b0, _IMAGES),
    "resnet18": Model(partial(architectures.resnet, (2, 2, 2, 2), False), _IMAGES),
    "resnet50": Model(partial(architectures.resnet, (3, 4, 6, 3), True), _IMAGES),
    "gpt2": Model(architectures.gpt2, torch.ones(1, 2, dtype=torch.long)),
}
SHAPES: dict[str, Shapes] = {
    "lora": [(8, 768), (768, 8)] * 200,
    "tiny-5000": [(64,)] * 5000,
    "scalar": [()],
    "odd": _scattered(300, 50_001),
    "tiny-20000": _scattered(20_000, 200),
    "vit-small": _transformer(1000, 197, 384, 12),
    "embedding": [(1_000_003, 33), *_linear(33, 1)],
    "bert-base": _transformer(30522, 512, 768, 12),
    "500m": _transformer(50257, 1024, 1280, 22),
}
NAMES = [*MODELS, *SHAPES]


@cache
def element_count(name: str) -> int:
    if name in SHAPES:
        return sum(torch.Size(shape).numel() for shape in SHAPES[name])
    with torch.device("meta"):
        return sum(param.numel() for param in MODELS[name].build().parameters())
