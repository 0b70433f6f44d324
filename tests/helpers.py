import copy

import torch
from torch import nn

from oracle import wide

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 3e-2}


def network(dropout=0.3, batch_norm=True):
    norm = [nn.BatchNorm1d(8)] * batch_norm
    layers = (
        nn.Linear(5, 8, bias=not batch_norm),
        *norm,
        nn.Tanh(),
        nn.Dropout(dropout),
        nn.Linear(8, 2),
    )
    return nn.Sequential(*layers).double()


def batches(count, rows=12, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, rows, 5, generator=generator, dtype=torch.float64).to(device)


def loss_of(model, x):
    return (model(x) - x[:, :2].sin()).square().mean()


def closure_of(model, x):
    """It does not call zero_grad, which rules that probe must not need."""

    def closure():
        loss = loss_of(model, x)
        loss.backward()
        return loss

    return closure


def objective(model, loss, seed=0):
    """The oracle's gradient and loss functions, evaluated on a copy with a fixed seed."""
    model = copy.deepcopy(model).double()

    def value(weights):
        for param, weight in zip(model.parameters(), weights, strict=True):
            param.data, param.grad = torch.tensor(weight, device=param.device), None
        # torch.manual_seed takes milliseconds where there is no GPU: it queues a call for one.
        (torch if param.is_cuda else torch.default_generator).manual_seed(seed)
        return loss(model)

    def gradient(weights):
        value(weights).backward()
        return [None if param.grad is None else wide(param.grad) for param in model.parameters()]

    return gradient, lambda weights: value(weights).item()


def handing_over(optimizer, params, grads, probe_grads=None):
    """A closure that sets ready gradients."""

    def closure():
        ready = probe_grads if optimizer.probing and probe_grads is not None else grads
        for param, grad in zip(params, ready, strict=True):
            param.grad = grad

    return closure


def snapshot(optimizer):
    """Copies of the weights and the per-parameter state."""
    params = [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]
    return copy.deepcopy({"params": params, "state": optimizer.state_dict()["state"]})


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
