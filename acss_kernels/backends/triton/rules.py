"""The update rules in Triton, in the two halves that csrc/rules.h describes.

`prepare_NAME` returns a tuple of float64 coefficients and the new running product. `NAME` returns
the direction per unit of lr, then the three state slots.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from acss_kernels.backends.triton.image import real_at

T: TypeAlias = tl.tensor


@triton.jit
def _power(base: T, exponent: T) -> T:
    return tl.exp(exponent * tl.log(base))


@triton.jit
def prepare_sgd(option: T, step: T, carry: T) -> tl.tuple:
    momentum, dampening, nesterov = real_at(option), real_at(option + 1), real_at(option + 2)
    return (momentum, tl.where(step == 1, 1, 1 - dampening), nesterov), carry


@triton.jit
def sgd(g: T, s0: T, s1: T, s2: T, k: tl.tuple) -> tl.tuple:
    s0 = k[0] * s0 + k[1] * g
    return tl.where(k[0] != 0, tl.where(k[2] != 0, g + k[0] * s0, s0), g), s0, s1, s2


@triton.jit
def prepare_adagrad(option: T, step: T, carry: T) -> tl.tuple:
    lr_decay, eps = real_at(option), real_at(option + 1)
    return (1 / (1 + (step - 1) * lr_decay), eps), carry


@triton.jit
def adagrad(g: T, s0: T, s1: T, s2: T, k: tl.tuple) -> tl.tuple:
    s0 += g * g
    return k[0] * g / (tl.sqrt(s0) + k[1]), s0, s1, s2


@triton.jit
def prepare_rmsprop(option: T, step: T, carry: T) -> tl.tuple:
    alpha, eps = real_at(option), real_at(option + 1)
    momentum, centered = real_at(option + 2), real_at(option + 3)
    return (alpha, 1 - alpha, eps, momentum, centered), carry


@triton.jit
def rmsprop(g: T, s0: T, s1: T, s2: T, k: tl.tuple) -> tl.tuple:
    s0 = k[0] * s0 + k[1] * g * g
    s2 = k[0] * s2 + k[1] * g
    variance = tl.where(k[4] != 0, s0 - s2 * s2, s0)
    s1 = k[3] * s1 + g / (tl.sqrt(tl.where(variance < 0, 0, variance)) + k[2])
    return s1, s0, s1, s2


@triton.jit
def prepare_adadelta(option: T, step: T, carry: T) -> tl.tuple:
    rho, eps = real_at(option), real_at(option + 1)
    return (rho, 1 - rho, eps), carry


@triton.jit
def adadelta(g: T, s0: T, s1: T, s2: T, k: tl.tuple) -> tl.tuple:
    s0 = k[0] * s0 + k[1] * g * g
    delta = tl.sqrt((s1 + k[2]) / (s0 + k[2])) * g
    return delta, s0, k[0] * s1 + k[1] * delta * delta, s2


@triton.jit
def _moment_coefficients(option: T, step: T, k6: T, k7: T) -> tl.tuple:
    beta1, beta2, eps = real_at(option), real_at(option + 1), real_at(option + 2)
    return beta1, 1 - beta1, beta2, 1 - beta2, 1 / tl.sqrt(1 - _power(beta2, step)), eps, k6, k7


@triton.jit
def _moments(g: T, s0: T, s1: T, k: tl.tuple) -> tl.tuple:
    return k[0] * s0 + k[1] * g, k[2] * s1 + k[3] * g * g


@triton.jit
def prepare_adam(option: T, step: T, carry: T) -> tl.tuple:
    beta1, amsgrad = real_at(option), real_at(option + 3)
    return _moment_coefficients(option, step, 1 / (1 - _power(beta1, step)), amsgrad), carry


@triton.jit
def adam(g: T, s0: T, s1: T, s2: T, k: tl.tuple) -> tl.tuple:
    s0, s1 = _moments(g, s0, s1, k)
    s2 = tl.where(s2 > s1, s2, s1)
    return k[6] * s0 / (tl.sqrt(tl.where(k[7] != 0, s2, s1)) * k[4] + k[5]), s0, s1, s2


@triton.jit
def prepare_nadam(option: T, step: T, carry: T) -> tl.tuple:
    beta1, momentum_decay = real_at(option), real_at(option + 3)
    base = tl.full((), 0.96, tl.float64)
    mu = beta1 * (1 - 0.5 * _power(base, step * momentum_decay))
    mu_next = beta1 * (1 - 0.5 * _power(base, (step + 1) * momentum_decay))
    carry *= mu
    of_gradient, of_average = (1 - mu) / (1 - carry), mu_next / (1 - carry * mu_next)
    return _moment_coefficients(option, step, of_gradient, of_average), carry


@triton.jit
def nadam(g: T, s0: T, s1: T, s2: T, k: tl.tuple) -> tl.tuple:
    s0, s1 = _moments(g, s0, s1, k)
    return (k[6] * g + k[7] * s0) / (tl.sqrt(s1) * k[4] + k[5]), s0, s1, s2
