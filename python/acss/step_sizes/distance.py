"""How far the weights have to go, judged from how far they have usefully come.

This is the estimate of Prodigy (Mishchenko and Defazio, 2024), taken on a sample of the elements:

    progress += η·⟨g, w₀ − w⟩      pull += η·g      distance = max(distance, progress/‖pull‖₁)

It stops growing once the gradient no longer agrees with the way that the weights have come.
"""

import math

import torch
from torch import Tensor

from acss.step import Memory, Step
from acss.step_sizes.scalars import Scalar, larger, scalar, smaller

_DENSE_STEPS, _LONGEST_GAP = 32, 16  # the gap between samples grows by a step in every 32


def restart(memory: Memory) -> None:
    memory.update(start=None, pull=None, progress=0.0, unsampled_weight=0.0)
    memory.update(distance=0.0, next_sample=0)


def is_sample_due(memory: Memory) -> bool:
    return memory.get("steps", 0) >= memory.get("next_sample", 0)


def advance(memory: Memory, step: Step, weight: Scalar, gradient_scale: Scalar) -> None:
    """Call before the update. The next sample stands for the steps that take none."""
    memory["unsampled_weight"] = weight = memory["unsampled_weight"] + weight
    if not is_sample_due(memory):
        return
    steps = memory["steps"]
    memory["next_sample"] = steps + min(max((steps + 1) // _DENSE_STEPS, 1), _LONGEST_GAP)
    w, g = step.sample(memory["rows"])
    start = w if memory["start"] is None else _like(w, memory["start"])
    # The step is skipped if the gradient is not finite, and must then leave no mark.
    g = g.mul_(weight * gradient_scale).nan_to_num_(0, 0, 0)
    pull = g if memory["pull"] is None else _like(g, memory["pull"]) + g
    travelled = (start - w).nan_to_num_(0, 0, 0)
    progress = memory["progress"] + scalar(g.dot(travelled))
    # SGD moves a few steep elements far more than the rest, and the L1 norm would follow those.
    root_count = math.sqrt(len(pull))
    length = scalar(pull.abs().sum() if step.update_rule.is_adaptive else pull.norm() * root_count)
    # With few elements the pull can cancel by chance, so the way that they have come is a bound.
    estimate = smaller(progress / larger(length, 1e-300), scalar(travelled.norm()) / root_count)
    memory.update(start=start, pull=pull, progress=progress, unsampled_weight=0.0)
    memory["distance"] = larger(memory["distance"], estimate)


def _like(sample: Tensor, kept: Tensor | list[float]) -> Tensor:
    """A checkpoint holds a list."""
    return torch.as_tensor(kept, dtype=sample.dtype, device=sample.device)
