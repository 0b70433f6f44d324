import math
from dataclasses import dataclass

import torch

from acss.step import Step
from acss.step_sizes.base import GradientDescentOnly, require_positive
from acss.step_sizes.scalars import as_tensor, scalar, smaller, where


@dataclass(frozen=True)
class Polyak(GradientDescentOnly):
    """Steps by min(max_step, gamma·(f − f_star)/‖g‖²), and not at all once f reaches f_star."""

    f_star: float = 0.0
    gamma: float = 1.0
    max_step: float = math.inf

    def __post_init__(self) -> None:
        if not (isinstance(self.f_star, int | float) and math.isfinite(self.f_star)):
            raise ValueError(f"f_star must be a finite number, not {self.f_star!r}")
        require_positive("gamma", self.gamma)
        require_positive("max_step", self.max_step, may_be_infinite=True)

    def update(self, step: Step, reading: None) -> None:
        peaks, scheduled = self.rates(step)
        is_empty = step.loss is None and step.has_zero_gradient()
        loss = scalar(step.shared_loss(self.f_star if is_empty else step.loss))
        sums = step.sums(weights=peaks)
        gap, square_norm = self.sign(step) * (loss - self.f_star), scalar(sums[0, 0])
        # A gap of one rounding error over a vanishing ‖g‖² would be a wild step.
        is_float = isinstance(step.loss, torch.Tensor) and step.loss.is_floating_point()
        rounding = 2 * torch.finfo(step.loss.dtype if is_float else torch.float64).eps
        moves = (gap > rounding * abs(self.f_star)) & (square_norm > 0)
        rate = smaller(self.gamma * gap / where(moves, square_norm, 1.0), self.max_step)
        # loss − loss is NaN for a non-finite loss, which skips the step.
        rate = where(moves, rate, 0.0) + (loss - loss)
        step.update(sums, lrs=scheduled, lr_scale=as_tensor(rate, step.device))
