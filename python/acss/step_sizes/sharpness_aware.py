from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from acss.step import Step
from acss.step_sizes.base import StepSize, require_positive


@dataclass(frozen=True)
class SharpnessAware(StepSize):
    """SAM (Foret et al., 2021): the update rule runs from w on g′, taken at w + rho·g/‖g‖."""

    rho: float = 0.05
    probes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("rho", self.rho)

    def measure(self, step: Step) -> Tensor:
        """Leaves g′ in `.grad`, so that clipping and a GradScaler work on it. Returns ‖g‖²."""
        step.probe(lrs=[-self.rho] * len(step.groups), normalize=True)
        step.adopt_probe_gradient()
        assert step.last_sums is not None
        return step.last_sums[-1, 0]

    def update(self, step: Step, reading: Tensor | None) -> None:
        # The quotient is NaN if g was not finite, which skips the step.
        step.update(lr_scale=None if reading is None else (reading + 1) / (reading + 1))
