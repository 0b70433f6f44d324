"""Arithmetic on a number that may live on a GPU, where reading it would make the host wait.

On the CPU the same number is a Python float, which is many times faster than a tensor.
"""

from typing import Any

import torch
from torch import Tensor

Scalar = Any  # a float, or a float64 tensor with no dimensions


def scalar(value: Tensor) -> Scalar:
    return value.item() if value.is_cpu else value


def as_tensor(value: Scalar, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.full((), value, dtype=torch.float64, device=device)


def larger(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Tensor):
        return a.clamp(min=b)
    return b.clamp(min=a) if isinstance(b, Tensor) else max(a, b)


def smaller(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Tensor):
        return a.clamp(max=b)
    return b.clamp(max=a) if isinstance(b, Tensor) else min(a, b)


def where(condition: bool | Tensor, a: Scalar, b: Scalar) -> Scalar:
    """If the condition is a tensor, `a` or `b` must be one too."""
    if isinstance(condition, Tensor):
        return torch.where(condition, a, b)
    return a if condition else b
