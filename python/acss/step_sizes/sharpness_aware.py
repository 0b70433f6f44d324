from dataclasses import dataclass
from typing import ClassVar

from acss.step import Step
from acss.step_sizes.base import StepSize, require_positive
from acss.step_sizes.scalars import Scalar, as_tensor, scalar


@dataclass(frozen=True)
class SharpnessAware(StepSize):
    """SAM (Foret et al., 2021): the update rule runs from w on g′, taken at w + rho·g/‖g‖."""

    rho: float = 0.05
    probes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("rho", self.rho)

    def measure(self, step: Step) -> Scalar:
        """Leaves g′ in `.grad`, so that clipping and a GradScaler work on it. Returns ‖g‖²."""
        step.probe(lrs=[-self.rho] * len(step.groups), normalize=True)
        step.adopt_probe_gradient()
        assert step.last_sums is not None
        return scalar(step.last_sums[-1, 0])

    def update(self, step: Step, reading: Scalar | None) -> None:
        # The difference is NaN if g was not finite, which skips the step.
        scale = 1.0 if reading is None else 1 + (reading - reading)
        step.update(lr_scale=as_tensor(scale, step.device))
