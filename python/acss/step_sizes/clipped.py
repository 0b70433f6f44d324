from dataclasses import dataclass

from acss.step import Step
from acss.step_sizes.base import StepSize, require_positive


@dataclass(frozen=True)
class Clipped(StepSize):
    """`clip_grad_norm_(params, max_norm)` folded into the update. `.grad` is left as it was."""

    max_norm: float

    def __post_init__(self) -> None:
        require_positive("max_norm", self.max_norm, may_be_infinite=True)

    def update(self, step: Step, reading: None) -> None:
        sums = step.sums()
        # The 1e-6 is clip_grad_norm_'s.
        scale = sums[0, 0].sqrt().add_(1e-6).reciprocal_().mul_(self.max_norm).clamp_(max=1)
        step.update(sums, grad_scale=scale)
