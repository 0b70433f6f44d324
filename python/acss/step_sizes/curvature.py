import math
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from acss.step import Step
from acss.step_sizes.base import Memory, StepSize, require_count, require_positive
from acss.step_sizes.resolution import resolved_probe
from acss_kernels.table import HALF_DTYPES, Ratio


class _Reading(NamedTuple):
    sums: Tensor | None  # None: the update's own kernel takes them
    probe_length: Tensor | None = None


@dataclass(frozen=True)
class Curvature(StepSize):
    """ACSS: scales the gradient by min(r_max, ‖g‖/‖g − g′‖), where g′ is taken at w − lr·g.

    Args:
        r_max: the cap on the ratio.
        probe_every: steps per probe. In between, the curvature 1/(lr·r) is held.
        normalize: whether the gradient is also divided by ‖g‖.
        scope: "global" for one ratio over all parameters, "tensor" for one each.
    """

    r_max: float = 10.0
    probe_every: int = 1
    normalize: bool = True
    scope: Literal["global", "tensor"] = "global"
    probes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("r_max", self.r_max, may_be_infinite=True)
        require_count("probe_every", self.probe_every)
        if self.scope not in ("global", "tensor"):
            raise ValueError(f"scope must be 'global' or 'tensor', not {self.scope!r}")

    @property
    def remembers(self) -> bool:
        return self.probe_every > 1

    def add_group(self, memory: Memory, group: dict[str, object]) -> None:
        if self.scope == "tensor":
            memory.pop("curvature", None)

    def is_due(self, memory: Memory) -> bool:
        return "curvature" not in memory or memory["age"] >= self.probe_every

    def measure(self, step: Step) -> _Reading | None:
        lr = _highest_lr(step)
        if not isinstance(lr, Tensor) and lr == 0:
            return None
        per_tensor = self.scope == "tensor"
        if (dtype := step.coarsest_dtype()) in HALF_DTYPES:
            return _Reading(*resolved_probe(step, lr, dtype, per_tensor))
        step.probe()
        return _Reading(None if step.updates_next else step.sums(per_tensor))

    def update(self, step: Step, reading: _Reading | None) -> None:
        ratio = Ratio(self.r_max, self.normalize, self.scope == "tensor")
        if reading is None:
            sums = step.sums(ratio.per_tensor)
            if (held := self._held(step, sums)) is not None:
                sums[:, 1] = sums[:, 0] * (held * _highest_lr(step)).square_()
            is_taken = step.update(sums, ratio, paired=True) is not None
            if is_taken and step.is_measured and held is not None:
                step.memory["age"] += 1
            return
        current = reading.sums
        if current is not None and not step.has_probed:
            # The gradient may have been unscaled or clipped since: keep r, but take ‖g‖ afresh.
            a, b = current[:, 0], current[:, 1]
            current = step.sums(ratio.per_tensor)
            current[:, 1] = torch.where(a == 0, b, current[:, 0] / a * b)
        taken = step.update(current, ratio, paired=True)
        if reading.probe_length is not None:
            step.memory["probe_length"] = reading.probe_length
        if taken is not None and self.probe_every > 1:
            self._hold(step, taken if ratio.per_tensor else taken[-1:])

    @staticmethod
    def _held(step: Step, sums: Tensor) -> Tensor | None:
        held = step.memory.get("curvature")
        if held is None or len(held) != len(sums):
            return None
        step.memory["curvature"] = torch.as_tensor(held, dtype=sums.dtype, device=sums.device)
        return step.memory["curvature"]

    def _hold(self, step: Step, sums: Tensor) -> None:
        curvature = (sums[:, 1] / sums[:, 0]).sqrt_() / _highest_lr(step)
        if curvature.is_cpu and not math.isfinite(curvature[-1]):
            return  # g was zero, so the probe stays due
        earlier = self._held(step, sums)
        is_known = curvature.isfinite() & curvature[-1].isfinite()
        step.memory["curvature"] = torch.where(
            is_known, curvature, 0 if earlier is None else earlier
        )
        step.memory["age"] = 1


def _highest_lr(step: Step) -> float | Tensor:
    on_device = [
        lr.detach().reshape(()) for lr in step.lrs if isinstance(lr, Tensor) and not lr.is_cpu
    ]
    on_host = max(
        (abs(float(lr)) for lr in step.lrs if not isinstance(lr, Tensor) or lr.is_cpu), default=0.0
    )
    if not on_device:
        return on_host
    return (
        reduce(torch.maximum, [lr.to(step.device) for lr in on_device]).double().clamp(min=on_host)
    )
