"""The update rules in plain torch.

Each takes the gradient, its state slots (replaced in the list), the 1-based step count, the
running product and its options. It returns the direction per unit of lr, and the new product.
"""

import math

import torch
from torch import Tensor

Result = tuple[Tensor, float]


def sgd(g: Tensor, s: list[Tensor], step: float, carry: float, *options: float) -> Result:
    momentum, dampening, nesterov = options
    if not momentum:
        return g, carry
    s[0] = momentum * s[0] + (1 if step == 1 else 1 - dampening) * g
    return (g + momentum * s[0] if nesterov else s[0]), carry


def adagrad(g: Tensor, s: list[Tensor], step: float, carry: float, *options: float) -> Result:
    lr_decay, eps = options
    s[0] = s[0] + g * g
    return g / (s[0].sqrt() + eps) / (1 + (step - 1) * lr_decay), carry


def rmsprop(g: Tensor, s: list[Tensor], step: float, carry: float, *options: float) -> Result:
    alpha, eps, momentum, centered = options
    variance = s[0] = alpha * s[0] + (1 - alpha) * g * g
    if centered:
        s[2] = alpha * s[2] + (1 - alpha) * g
        variance = (variance - s[2] * s[2]).clamp(min=0)
    s[1] = momentum * s[1] + g / (variance.sqrt() + eps)
    return s[1], carry


def adadelta(g: Tensor, s: list[Tensor], step: float, carry: float, *options: float) -> Result:
    rho, eps = options
    s[0] = rho * s[0] + (1 - rho) * g * g
    delta = ((s[1] + eps) / (s[0] + eps)).sqrt() * g
    s[1] = rho * s[1] + (1 - rho) * delta * delta
    return delta, carry


def _advance_moments(g: Tensor, s: list[Tensor], beta1: float, beta2: float) -> None:
    s[0] = beta1 * s[0] + (1 - beta1) * g
    s[1] = beta2 * s[1] + (1 - beta2) * g * g


def adam(g: Tensor, s: list[Tensor], step: float, carry: float, *options: float) -> Result:
    beta1, beta2, eps, amsgrad = options
    _advance_moments(g, s, beta1, beta2)
    if amsgrad:
        s[2] = torch.maximum(s[2], s[1])
    denominator = s[2 if amsgrad else 1].sqrt() / math.sqrt(1 - beta2**step) + eps
    return s[0] / (1 - beta1**step) / denominator, carry


def nadam(g: Tensor, s: list[Tensor], step: float, carry: float, *options: float) -> Result:
    beta1, beta2, eps, momentum_decay = options
    mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (step, step + 1))
    carry *= mu
    _advance_moments(g, s, beta1, beta2)
    blend = (1 - mu) / (1 - carry) * g + mu_next / (1 - carry * mu_next) * s[0]
    return blend / (s[1].sqrt() / math.sqrt(1 - beta2**step) + eps), carry
