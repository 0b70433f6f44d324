"""Small deterministic problems over one vector."""

import torch
from torch.nn import functional as F


class Problem:
    def __init__(self, start, function):
        self.w, self.function, self.evaluations = start.clone().requires_grad_(), function, 0

    def value(self):
        return self.function(self.w.detach()).item()

    def closure(self):
        self.evaluations += 1
        self.w.grad = None
        loss = self.function(self.w)
        loss.backward()
        return loss

    def run(self, optimizer, steps):
        for _ in range(steps):
            optimizer.step(self.closure)


def quadratic(seed, smallest=0.5, largest=4.0, device="cpu"):
    """wᵀBw/2 from a random start, and its Hessian B, whose eigenvalues span the given range."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(7, 6, generator=generator, dtype=torch.float64)
    axes = torch.linalg.qr(values[1:]).Q
    hessian = (axes * torch.linspace(smallest, largest, 6, dtype=torch.float64) @ axes.T).to(device)
    return Problem(values[0].to(device), lambda w: w @ hessian @ w / 2), hessian


def logistic(x, y, ridge=0.0):
    def function(w):
        return -F.logsigmoid(y * (x @ w)).mean() + ridge / 2 * w.square().sum()

    return Problem(x.new_zeros(x.shape[1]), function)
