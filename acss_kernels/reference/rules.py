"""Each update rule's `direction` from csrc/rules.h, in plain torch.

`s` has the rule's state and `k` its coefficients, under the names that they have there.
"""

from types import SimpleNamespace as Fields

import torch
from torch import Tensor


def sgd(g: Tensor, s: Fields, k: Fields) -> Tensor:
    if not k.momentum:
        return g
    s.velocity = k.momentum * s.velocity + k.gradient_share * g
    return g + k.momentum * s.velocity if k.nesterov else s.velocity


def adagrad(g: Tensor, s: Fields, k: Fields) -> Tensor:
    s.squares = s.squares + g * g
    return k.annealing * g / (s.squares.sqrt() + k.eps)


def rmsprop(g: Tensor, s: Fields, k: Fields) -> Tensor:
    variance = s.v = k.alpha * s.v + k.one_minus_alpha * g * g
    if k.centered:
        s.mean = k.alpha * s.mean + k.one_minus_alpha * g
        variance = (variance - s.mean * s.mean).clamp(min=0)
    s.velocity = k.momentum * s.velocity + g / (variance.sqrt() + k.eps)
    return s.velocity


def adadelta(g: Tensor, s: Fields, k: Fields) -> Tensor:
    s.v = k.rho * s.v + k.one_minus_rho * g * g
    delta = ((s.u + k.eps) / (s.v + k.eps)).sqrt() * g
    s.u = k.rho * s.u + k.one_minus_rho * delta * delta
    return delta


def _advance_moments(g: Tensor, s: Fields, k: Fields) -> None:
    s.m = k.beta1 * s.m + k.one_minus_beta1 * g
    s.v = k.beta2 * s.v + k.one_minus_beta2 * g * g


def adam(g: Tensor, s: Fields, k: Fields) -> Tensor:
    _advance_moments(g, s, k)
    if k.amsgrad:
        s.max_v = torch.maximum(s.max_v, s.v)
    return k.unbias_m * s.m / ((s.max_v if k.amsgrad else s.v).sqrt() * k.unbias_root_v + k.eps)


def nadam(g: Tensor, s: Fields, k: Fields) -> Tensor:
    _advance_moments(g, s, k)
    return (k.g_share * g + k.m_share * s.m) / (s.v.sqrt() * k.unbias_root_v + k.eps)
