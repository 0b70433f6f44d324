from dataclasses import dataclass

from acss.step import Step
from acss.step_sizes.base import StepSize


@dataclass(frozen=True)
class Normalized(StepSize):
    """Feeds g/‖g‖ to the update rule."""

    def update(self, step: Step, reading: None) -> None:
        # Without a g′ the ratio is at its cap.
        step.update(r_max=1.0, normalize=True)
