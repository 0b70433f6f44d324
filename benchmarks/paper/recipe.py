"""The optimizers with the paper's settings."""

from collections.abc import Iterable

import torch

import acss
from benchmarks.optimizers import OPTIMIZERS


def paper_optimizer(
    name: str, params: Iterable[torch.Tensor], lr: float, step_size: acss.StepSize | None
) -> acss.FusedOptimizer:
    kind, options, _ = OPTIMIZERS[name]
    if "momentum" in options and step_size is not None:
        options = options | {"momentum": 0.55}
    if kind == "RMSprop":
        options = options | {"eps": 1e-6}
    return getattr(acss, kind)(params, lr=lr, step_size=step_size, **options)
