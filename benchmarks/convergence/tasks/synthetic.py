"""Tasks whose data comes from a formula."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.convergence.tasks.task import Calling, Task, squared_error
from benchmarks.models import mlp


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _ring_of_gaussians(count: int) -> Tensor:
    generator = _generator()
    angle = torch.randint(8, (count,), generator=generator) * torch.pi / 4
    centres = 2 * torch.stack([angle.cos(), angle.sin()], 1)
    return centres + 0.2 * torch.randn(count, 2, generator=generator)


def _derivative(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def regression(data: Path) -> Task:
    """Friedman's first function, with unit noise and targets left unscaled."""
    generator = _generator()
    x = torch.rand(22000, 10, generator=generator)
    y = 10 * (torch.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]
    y += 5 * x[:, 4] + torch.randn(len(x), generator=generator)
    return Task(lambda: mlp(10, 64, 64, 1), (2 * x - 1, y[:, None]), 2000, 64, 1500, squared_error)


def regression_10000_steps(data: Path) -> Task:
    return replace(regression(data), batch=8, steps=10000)


def variational_inference(data: Path) -> Task:
    """Bayesian linear regression. Its parameters are two vectors, which both start at zero."""
    generator = _generator()
    x = torch.randn(3000, 40, generator=generator)
    y = x @ (3 * torch.randn(40, generator=generator)) + torch.randn(len(x), generator=generator)

    def loss(posterior: nn.ParameterList, x: Tensor, y: Tensor) -> Tensor:
        mean, log_scale = posterior
        variance = (2 * log_scale).exp()
        misfit = ((x @ mean - y) ** 2 + x**2 @ variance).mean() / 2
        return misfit + ((mean**2 + variance) / 18 - log_scale).sum() / 2000

    def make() -> nn.Module:
        return nn.ParameterList(torch.zeros(40) for _ in range(2))

    return Task(make, (x, y), 1000, 32, 1000, loss)


def matrix_factorization(data: Path) -> Task:
    """Ratings from a rank-8 model of 4,000 users and items, the low numbers most often."""
    generator = _generator()
    pairs = (torch.rand(400_000, 2, generator=generator) ** 2 * 2000).long()
    pairs[:, 1] += 2000
    truth = torch.randn(4000, 8, generator=generator) * 0.6
    ratings = truth[pairs].prod(1).sum(1) + 0.5 * torch.randn(len(pairs), generator=generator)

    def make() -> nn.Module:
        table = nn.Embedding(4000, 16)
        nn.init.normal_(table.weight, std=0.1)
        return Calling(table, lambda table, pairs: table(pairs).prod(1).sum(1))

    return Task(make, (pairs, ratings), 10000, 512, 1000, squared_error)


def diffusion(data: Path) -> Task:
    """The network tells the noise from a noisy point and its noise level."""
    points, generator = _ring_of_gaussians(100_000), torch.Generator().manual_seed(1)
    noise = torch.randn(points.shape, generator=generator)
    angle = torch.rand(len(points), 1, generator=generator) * torch.pi / 2
    inputs = torch.cat([angle.cos() * points + angle.sin() * noise, angle], 1)

    def make() -> nn.Module:
        return mlp(3, 96, 96, 96, 2, activation=nn.SiLU)

    return Task(make, (inputs, noise), 10000, 128, 1500, squared_error)


def gan(data: Path) -> Task:
    """The score is the sliced Wasserstein distance between real and generated points."""

    def generate(model: nn.ModuleDict, real: Tensor) -> Tensor:
        return model["generator"](torch.randn(len(real), 8))

    def critic_loss(model: nn.ModuleDict, real: Tensor) -> Tensor:
        on_real, on_fake = model["critic"](real), model["critic"](generate(model, real).detach())
        return (F.softplus(-on_real) + F.softplus(on_fake)).mean()

    def generator_loss(model: nn.ModuleDict, real: Tensor) -> Tensor:
        return F.softplus(-model["critic"](generate(model, real))).mean()

    def distance(model: nn.ModuleDict, real: Tensor) -> Tensor:
        directions = F.normalize(torch.randn(2, 64), dim=0)
        sides = [(points @ directions).sort(0).values for points in (real, generate(model, real))]
        return (sides[0] - sides[1]).abs().mean()

    def make() -> nn.Module:
        return nn.ModuleDict({"critic": mlp(2, 64, 64, 1), "generator": mlp(8, 64, 64, 2)})

    players = {"critic": critic_loss, "generator": generator_loss}
    return Task(make, (_ring_of_gaussians(50000),), 4000, 64, 1200, distance, 3, players=players)


def pinn_poisson(data: Path) -> Task:
    """u″ = −sin 3πx − sin πx, with u(±1) = 0, from noisy readings of the right-hand side."""
    generator = _generator()
    x = 2 * torch.rand(50000, 1, generator=generator) - 1
    source = (3 * torch.pi * x).sin() + (torch.pi * x).sin()
    source += 0.1 * torch.randn(x.shape, generator=generator)

    @torch.enable_grad()
    def loss(model: nn.Module, x: Tensor, source: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        residual = _derivative(_derivative(model(x), x), x) + source
        return residual.square().mean() + model(torch.tensor([[-1.0], [1.0]])).square().mean()

    return Task(lambda: mlp(1, 32, 32, 1, activation=nn.Tanh), (x, source), 2000, 64, 1500, loss)


def pinn_burgers(data: Path) -> Task:
    """Burgers' equation with viscosity 0.05, from u(x, 0) = −sin πx and u(±1, t) = 0."""
    points = torch.rand(50000, 2, generator=_generator()) * torch.tensor([2, 1])
    points[:, 0] -= 1

    @torch.enable_grad()
    def loss(model: nn.Module, points: Tensor) -> Tensor:
        x, t = (column.clone().requires_grad_() for column in points.split(1, 1))
        u = model(torch.cat([x, t], 1))
        slope = _derivative(u, x)
        residual = _derivative(u, t) + u * slope - 0.05 * _derivative(slope, x)
        x, t = points.split(1, 1)
        start = model(torch.cat([x, 0 * t], 1)) + (torch.pi * x).sin()
        walls = model(torch.cat([x.sign(), t], 1))
        return torch.cat([residual, start, walls], 1).square().mean().sqrt()

    return Task(lambda: mlp(2, 32, 32, 32, 1, activation=nn.Tanh), (points,), 4000, 128, 1200, loss)
