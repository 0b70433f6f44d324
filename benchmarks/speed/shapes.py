"""Parameter shapes of real architectures."""

import random

Shapes = list[tuple[int, ...]]


def _linear(inputs: int, outputs: int) -> Shapes:
    return [(outputs, inputs), (outputs,)]


def _normed_conv(inputs: int, outputs: int, size: int) -> Shapes:
    return [(outputs, inputs, size, size), (outputs,), (outputs,)]


def _resnet50() -> Shapes:
    shapes, inputs = _normed_conv(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += _normed_conv(inputs, 4 * width, 1)
        for _ in range(blocks):
            shapes += _normed_conv(inputs, width, 1) + _normed_conv(width, width, 3)
            shapes += _normed_conv(width, inputs := 4 * width, 1)
    return shapes + _linear(2048, 1000)


def _mobilenet_v2() -> Shapes:
    shapes, inputs = _normed_conv(3, 32, 3), 32
    for outputs, blocks in ((16, 1), (24, 2), (32, 3), (64, 4), (96, 3), (160, 3), (320, 1)):
        for _ in range(blocks):
            wide = 6 * inputs
            shapes += _normed_conv(inputs, wide, 1) + _normed_conv(1, wide, 3)
            shapes += _normed_conv(wide, inputs := outputs, 1)
    return shapes + _normed_conv(320, 1280, 1) + _linear(1280, 1000)


def _transformer(symbols: int, length: int, width: int, depth: int) -> Shapes:
    norm = [(width,), (width,)]
    block = norm + _linear(width, 3 * width) + _linear(width, width)
    block += norm + _linear(width, 4 * width) + _linear(4 * width, width)
    return [(symbols, width), (length, width), *block * depth, *norm]


def _scattered(count: int, largest: int) -> Shapes:
    generator = random.Random(0)
    return [(generator.randint(1, largest),) for _ in range(count)]


HEADLINE: dict[str, Shapes] = {
    "mlp": _linear(784, 128) + _linear(128, 64) + _linear(64, 10),
    "lora": [(8, 768), (768, 8)] * 200,
    "resnet50": _resnet50(),
    "gpt2": _transformer(50257, 1024, 768, 12),
    "tiny-5000": [(64,)] * 5000,
}
SHAPES = HEADLINE | {
    "scalar": [()],
    "odd": _scattered(300, 50_001),
    "tiny-20000": _scattered(20_000, 200),
    "mobilenet": _mobilenet_v2(),
    "vit-small": _transformer(1000, 197, 384, 12),
    "embedding": [(1_000_003, 33), *_linear(33, 1)],
    "bert-base": _transformer(30522, 512, 768, 12),
    "500m": _transformer(50257, 1024, 1280, 22),
}
