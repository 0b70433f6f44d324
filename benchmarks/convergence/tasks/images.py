"""Networks that learn handwritten digits."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import local_data
from benchmarks.convergence.tasks.task import Calling, Task, quiet_transformers, squared_error
from benchmarks.models import mlp


def _convolution(inputs: int, outputs: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _residual(inner: nn.Module) -> nn.Module:
    return Calling(inner, lambda inner, x: x + inner(x))


def _noise(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0))


def mlp_classifier(data: Path) -> Task:
    return Task(lambda: mlp(784, 128, 10), local_data.mnist(data), 2000, 64, 600, seeds=3)


def mlp_batch_8(data: Path) -> Task:
    return replace(mlp_classifier(data), batch=8, steps=1500)


def softmax_constant_lr(data: Path) -> Task:
    return replace(mlp_classifier(data), make_model=lambda: mlp(784, 10), has_schedule=False)


def zero_weights(data: Path) -> Task:
    def make() -> nn.Module:
        model = mlp(784, 10)
        for param in model.parameters():
            nn.init.zeros_(param)
        return model

    return replace(mlp_classifier(data), make_model=make)


def _transfer(task: Task) -> Task:
    """The model has already learned the same images, transposed."""
    torch.manual_seed(0)
    model, (pixels, labels) = task.make_model(), task.tensors
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(pixels) - task.held_out, (1000, 32)):
        optimizer.zero_grad()
        task.loss(model, pixels[rows].mT, labels[rows]).backward()
        optimizer.step()
    return replace(task, make_model=lambda: deepcopy(model), steps=300)


def mlp_transfer(data: Path) -> Task:
    return _transfer(mlp_classifier(data))


def resnet_transfer(data: Path) -> Task:
    return _transfer(resnet_weight_decay(data))


def batch_norm_mlp(data: Path) -> Task:
    def make() -> nn.Module:
        return nn.Sequential(mlp(49, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))

    pixels, labels = local_data.mnist(data)
    return Task(make, (F.avg_pool2d(pixels, 4)[:3500], labels[:3500]), 2000, 32, 300, seeds=3)


def batch_norm_cnn(data: Path) -> Task:
    def make() -> nn.Module:
        stages = _convolution(1, 16, 2), _convolution(16, 32, 2), _convolution(32, 32, 2)
        return nn.Sequential(*stages, mlp(512, 10))

    return Task(make, local_data.mnist(data), 2000, 32, 500)


def resnet_weight_decay(data: Path) -> Task:
    def stage(inputs: int, outputs: int) -> nn.Module:
        block = nn.Sequential(_convolution(outputs, outputs, 1), _convolution(outputs, outputs, 1))
        return nn.Sequential(_convolution(inputs, outputs, 2), _residual(block))

    def make() -> nn.Module:
        return nn.Sequential(stage(1, 16), stage(16, 32), nn.AdaptiveAvgPool2d(1), mlp(32, 10))

    return Task(make, local_data.mnist(data), 2000, 32, 400, weight_decay=0.05)


def vision_transformer(data: Path) -> Task:
    hub = quiet_transformers()
    sizes = {"hidden_size": 48, "intermediate_size": 96, "image_size": 28, "patch_size": 7}
    config = hub.ViTConfig(
        num_hidden_layers=2, num_attention_heads=3, num_channels=1, num_labels=10, **sizes
    )

    def make() -> nn.Module:
        return Calling(hub.ViTForImageClassification(config), lambda vit, x: vit(x).logits)

    return Task(make, local_data.mnist(data), 2000, 32, 500, weight_decay=0.1)


def gru_on_rows(data: Path) -> Task:
    def make() -> nn.Module:
        gru = Calling(nn.GRU(14, 48, batch_first=True), lambda gru, x: gru(x[:, 0])[1][0])
        return nn.Sequential(nn.AvgPool2d(2), gru, nn.Linear(48, 10))

    return Task(make, local_data.mnist(data), 2000, 8, 1500)


def autoencoder_constant_lr(data: Path) -> Task:
    def loss(model: nn.Module, pixels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(pixels), (pixels + 1) / 2)

    def make() -> nn.Module:
        return mlp(784, 128, 32, 128, 784, activation=nn.Tanh)

    pixels = local_data.mnist(data)[0].flatten(1)
    return Task(make, (pixels,), 2000, 64, 800, loss, has_schedule=False)


def variational_autoencoder(data: Path) -> Task:
    """The loss is summed over the pixels, so its gradient is hundreds of times the others'."""

    def loss(model: nn.Sequential, pixels: Tensor) -> Tensor:
        mean, log_variance = model[0](pixels).chunk(2, 1)
        logits = model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        misfit = F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum")
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return (misfit + divergence) / len(pixels)

    def make() -> nn.Module:
        return nn.Sequential(mlp(784, 128, 20), mlp(10, 128, 784))

    return Task(make, ((local_data.mnist(data)[0].flatten(1) + 1) / 2,), 2000, 64, 1000, loss)


def convolutional_denoiser(data: Path) -> Task:
    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, 1)
        return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.SiLU())

    def make() -> nn.Module:
        lower = nn.Sequential(block(16, 32, 2), block(32, 16), nn.Upsample(scale_factor=2))
        return nn.Sequential(
            nn.PixelUnshuffle(2),
            block(4, 16),
            _residual(lower),
            nn.Conv2d(16, 4, 3, 1, 1),
            nn.PixelShuffle(2),
        )

    clean = local_data.mnist(data)[0]
    return Task(make, (clean + _noise(clean), clean), 1000, 16, 600, squared_error)
