"""The update rules in Triton, in the two halves that csrc/rules.h describes.

`prepare_NAME` reads a group's options, and returns the coefficients and NAdam's product. `NAME`
returns the direction per unit of lr, and the three state slots.
"""

import triton
import triton.language as tl

from acss_kernels.triton.layout import T, real_at


@triton.jit
def _power(base: T, exponent: T) -> T:
    return tl.exp(exponent * tl.log(base))


@triton.jit
def _options(first: T) -> tl.tuple:
    return real_at(first), real_at(first + 1), real_at(first + 2), real_at(first + 3)


@triton.jit
def prepare_sgd(options: T, step: T, mu_product: T) -> tl.tuple:
    momentum, dampening, nesterov = _options(options)[:3]
    return (momentum, tl.where(step == 1, 1, 1 - dampening), nesterov), mu_product


@triton.jit
def sgd(g: T, velocity: T, second: T, third: T, k: tl.tuple) -> tl.tuple:
    momentum, gradient_share, nesterov = k[:3]
    velocity = momentum * velocity + gradient_share * g
    ahead = tl.where(nesterov != 0, g + momentum * velocity, velocity)
    return tl.where(momentum != 0, ahead, g), velocity, second, third


@triton.jit
def prepare_adagrad(options: T, step: T, mu_product: T) -> tl.tuple:
    lr_decay, eps = _options(options)[:2]
    return (1 / (1 + (step - 1) * lr_decay), eps), mu_product


@triton.jit
def adagrad(g: T, squares: T, second: T, third: T, k: tl.tuple) -> tl.tuple:
    annealing, eps = k[:2]
    squares += g * g
    return annealing * g / (tl.sqrt(squares) + eps), squares, second, third


@triton.jit
def prepare_rmsprop(options: T, step: T, mu_product: T) -> tl.tuple:
    alpha, eps, momentum, centered = _options(options)
    return (alpha, 1 - alpha, eps, momentum, centered), mu_product


@triton.jit
def rmsprop(g: T, v: T, velocity: T, mean: T, k: tl.tuple) -> tl.tuple:
    alpha, one_minus_alpha, eps, momentum, centered = k[:5]
    v = alpha * v + one_minus_alpha * g * g
    mean = alpha * mean + one_minus_alpha * g
    variance = tl.where(centered != 0, v - mean * mean, v)
    velocity = momentum * velocity + g / (tl.sqrt(tl.where(variance < 0, 0, variance)) + eps)
    return velocity, v, velocity, mean


@triton.jit
def prepare_adadelta(options: T, step: T, mu_product: T) -> tl.tuple:
    rho, eps = _options(options)[:2]
    return (rho, 1 - rho, eps), mu_product


@triton.jit
def adadelta(g: T, v: T, u: T, third: T, k: tl.tuple) -> tl.tuple:
    rho, one_minus_rho, eps = k[:3]
    v = rho * v + one_minus_rho * g * g
    delta = tl.sqrt((u + eps) / (v + eps)) * g
    return delta, v, rho * u + one_minus_rho * delta * delta, third


@triton.jit
def _advance_moments(g: T, m: T, v: T, k: tl.tuple) -> tl.tuple:
    beta1, one_minus_beta1, beta2, one_minus_beta2 = k[:4]
    return beta1 * m + one_minus_beta1 * g, beta2 * v + one_minus_beta2 * g * g


@triton.jit
def prepare_adam(options: T, step: T, mu_product: T) -> tl.tuple:
    beta1, beta2, eps, amsgrad = _options(options)
    unbias_m, unbias_root_v = 1 / (1 - _power(beta1, step)), 1 / tl.sqrt(1 - _power(beta2, step))
    return (beta1, 1 - beta1, beta2, 1 - beta2, unbias_root_v, eps, unbias_m, amsgrad), mu_product


@triton.jit
def adam(g: T, m: T, v: T, max_v: T, k: tl.tuple) -> tl.tuple:
    unbias_root_v, eps, unbias_m, amsgrad = k[4:]
    m, v = _advance_moments(g, m, v, k)
    max_v = tl.where(max_v > v, max_v, v)
    denominator = tl.sqrt(tl.where(amsgrad != 0, max_v, v)) * unbias_root_v + eps
    return unbias_m * m / denominator, m, v, max_v


@triton.jit
def prepare_nadam(options: T, step: T, mu_product: T) -> tl.tuple:
    beta1, beta2, eps, momentum_decay = _options(options)
    base = tl.full((), 0.96, tl.float64)
    mu = beta1 * (1 - 0.5 * _power(base, step * momentum_decay))
    next_mu = beta1 * (1 - 0.5 * _power(base, (step + 1) * momentum_decay))
    mu_product *= mu
    g_share, m_share = (1 - mu) / (1 - mu_product), next_mu / (1 - mu_product * next_mu)
    unbias_root_v = 1 / tl.sqrt(1 - _power(beta2, step))
    return (beta1, 1 - beta1, beta2, 1 - beta2, unbias_root_v, eps, g_share, m_share), mu_product


@triton.jit
def nadam(g: T, m: T, v: T, third: T, k: tl.tuple) -> tl.tuple:
    unbias_root_v, eps, g_share, m_share = k[4:]
    m, v = _advance_moments(g, m, v, k)
    return (g_share * g + m_share * m) / (tl.sqrt(v) * unbias_root_v + eps), m, v, third
