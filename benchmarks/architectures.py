"""Well-known architectures at their real sizes, with their buffers, for timing."""

import torch
from torch import Tensor, nn

from benchmarks.models import CharTransformer


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _classifier(features: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000)]


class Residual(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


class SqueezeExcite(nn.Module):
    def __init__(self, width: int, narrow: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Conv2d(width, narrow, 1), nn.SiLU(), nn.Conv2d(narrow, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()


def resnet(depths: tuple[int, ...], has_bottlenecks: bool) -> nn.Module:
    layers, inputs = [_conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if has_bottlenecks else width
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if has_bottlenecks:
                branch = [_conv(inputs, width, 1), nn.ReLU(True), _conv(width, width, 3, stride)]
                branch += [nn.ReLU(True), _conv(width, outputs, 1)]
            else:
                branch = [_conv(inputs, width, 3, stride), nn.ReLU(True), _conv(width, width, 3)]
            shortcut = _conv(inputs, outputs, 1, stride) if inputs != outputs else None
            layers += [Residual(branch, shortcut), nn.ReLU(True)]
            inputs = outputs
    return nn.Sequential(*layers, *_classifier(inputs))


def _inverted_residuals(stages: list[tuple[int, int, int, int]], excites: bool) -> nn.Module:
    """Each stage is (channels, blocks, stride, kernel size)."""
    activation = nn.SiLU if excites else nn.ReLU6
    layers, inputs = [_conv(3, 32, 3, 2), activation(True)], 32
    for stage, (outputs, depth, stride, size) in enumerate(stages):
        for block in range(depth):
            wide = 6 * inputs if stage else inputs
            branch = [_conv(inputs, wide, 1), activation(True)] if stage else []
            branch += [_conv(wide, wide, size, 1 if block else stride, wide), activation(True)]
            branch += [SqueezeExcite(wide, inputs // 4)] if excites else []
            branch += [_conv(wide, outputs, 1)]
            layers.append(Residual(branch) if block else nn.Sequential(*branch))
            inputs = outputs
    return nn.Sequential(*layers, _conv(inputs, 1280, 1), activation(True), *_classifier(1280))


def mobilenet_v2() -> nn.Module:
    stages = zip(
        (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1), strict=True
    )
    return _inverted_residuals([(*stage, 3) for stage in stages], excites=False)


def efficientnet_b0() -> nn.Module:
    channels, depths = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    stages = zip(channels, depths, (1, 2, 2, 2, 1, 2, 1), (3, 3, 5, 3, 5, 5, 3), strict=True)
    return _inverted_residuals(list(stages), excites=True)


def gpt2() -> nn.Module:
    with torch.device("meta"):  # its initial values do not matter, and take seconds to draw
        model = CharTransformer(50257, 1024, 768, 12)
    model = model.to_empty(device=torch.get_default_device())
    model.head[1].weight, model.head[1].bias = model.embedding.weight, None
    for param in model.parameters():
        nn.init.constant_(param, 0.01)
    return model
