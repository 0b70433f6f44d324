"""The small regression that the training-stack examples share."""

import torch
from torch import Tensor, nn


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))


def batches(count: int, seed: int = 0) -> Tensor:
    return torch.randn(count, 32, 8, generator=torch.Generator().manual_seed(seed))


def loss_of(model: nn.Module, x: Tensor) -> Tensor:
    return (model(x).float() - x[:, :2].sin().sum(1, keepdim=True)).square().mean()
