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
        step.update(max_norm=self.max_norm)
