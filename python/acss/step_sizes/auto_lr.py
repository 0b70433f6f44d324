import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from acss.step import Step
from acss.step_sizes.base import FindsItsOwnRate, Memory, require_count

_FIRST_RATE = 1e-6
_FIRST_PROBES = 10
_MAX_FACTOR = 3.0
_SPIKE = 10.0


@dataclass(frozen=True)
class AutoLR(FindsItsOwnRate):
    probe_every: int = 10
    probes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_count("probe_every", self.probe_every)

    def is_due(self, memory: Memory) -> bool:
        return memory.get("probes", 0) < _FIRST_PROBES or memory["age"] >= self.probe_every

    def measure(self, step: Step) -> Tensor:
        peaks, _ = self.rates(step)
        rate = step.memory.get("rate", _FIRST_RATE)
        step.probe([rate * peak for peak in peaks], along_update=True)
        return step.sums()

    def update(self, step: Step, reading: Tensor | None) -> None:
        memory = step.memory
        rate = memory.get("rate", _FIRST_RATE)
        if reading is not None:
            a, b, _ = reading[0].tolist()
            weight = 1 if memory.get("probes", 0) < _FIRST_PROBES else 0.2
            rate *= min(max((0.5 * math.sqrt(a / (b + 1e-300))) ** weight, 1 / 3), 3)
        if (
            step.update(
                reading, lrs=[rate * lr for lr in self.rates(step)[1]], paired=reading is not None
            )
            is not None
        ):
            memory["age"] = memory.get("age", 0) + 1
            if reading is not None:
                memory.update(rate=rate, age=1, probes=memory.get("probes", 0) + 1)
