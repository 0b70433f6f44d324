import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from acss.step import Step
from acss.step_sizes import probe_timing
from acss.step_sizes.base import Memory, StepSize, require_count, require_positive
from acss.step_sizes.resolution import VISIBLE_CHANGE, resolved_probe


class _Reading(NamedTuple):
    sums: Tensor | None  # None: the update's own kernel takes them
    stretching: dict[str, Any]  # the options that scale a stretched probe's change back


@dataclass(frozen=True)
class Curvature(StepSize):
    """ACSS: scales the gradient by min(r_max, ‖g‖/‖g − g′‖), where g′ is taken at w − lr·g.

    Args:
        r_max: the cap on the ratio.
        probe_every: steps per probe. In between, the curvature 1/(lr·r) is held. With "auto", every
            step probes while the ratio is near the cap, and ever fewer while it is far above.
        normalize: whether the gradient is also divided by ‖g‖.
        scope: "global" for one ratio over all parameters, "tensor" for one each.
    """

    r_max: float = 10.0
    probe_every: int | Literal["auto"] = 1
    normalize: bool = True
    scope: Literal["global", "tensor"] = "global"
    probes: ClassVar[bool] = True
    logged: ClassVar[tuple[str, ...]] = ("ratio", "probes")

    def __post_init__(self) -> None:
        require_positive("r_max", self.r_max, may_be_infinite=True)
        if self.probe_every != "auto":
            require_count('probe_every, unless it is "auto",', self.probe_every)
        if self.scope not in ("global", "tensor"):
            raise ValueError(f"scope must be 'global' or 'tensor', not {self.scope!r}")

    def add_group(self, memory: Memory, group: dict[str, object]) -> None:
        if self.scope == "tensor":
            memory.pop("curvature", None)

    def is_due(self, memory: Memory, tensor_count: int) -> bool:
        is_held = len(memory.get("curvature", ())) == self._rows(tensor_count)
        return not is_held or memory.get("age", math.inf) >= self._gap(memory)

    def is_brought_forward(self, memory: Memory, groups: list[dict[str, Any]]) -> bool:
        return self.probe_every == "auto" and probe_timing.is_brought_forward(memory, groups)

    def probes_every_step(self, memory: Memory) -> bool:
        return self._gap(memory) == 1

    def _gap(self, memory: Memory) -> int:
        return memory.get("gap", 1) if self.probe_every == "auto" else self.probe_every

    def _rows(self, tensor_count: int) -> int:
        return tensor_count + 1 if self.scope == "tensor" else 1

    def measure(self, step: Step) -> _Reading | None:
        if not any((isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0 for lr in step.lrs):
            return None  # there is nothing to measure, so the next step probes
        stretching = {}
        if change := VISIBLE_CHANGE.get(step.coarsest_dtype()):
            stretching = {"probe_length": resolved_probe(step, change), "visible_change": change}
        else:
            step.probe()
        return _Reading(
            None if step.updates_next else step.sums(self.scope == "tensor"), stretching
        )

    def update(self, step: Step, reading: _Reading | None) -> None:
        measured, stretching = reading or (None, {})
        holds = self.probe_every != 1
        curvature = self._held_curvature(step) if holds or reading is None else None
        step.update(
            r_max=self.r_max,
            normalize=self.normalize,
            per_tensor=self.scope == "tensor",
            measured=measured,
            curvature=curvature,
            **stretching,
        )
        memory = step.memory
        if stretching:
            memory["probe_length"] = stretching["probe_length"]
        if curvature is None or not holds or not step.is_measured:
            return
        if reading is None:
            if "age" in memory:
                memory["age"] += 1
        # After a probe that failed, or met a zero gradient, the next step probes again.
        elif step.was_taken() and math.isfinite(curvature[-1]):
            memory.update(curvature=curvature, age=1)
            if self.probe_every == "auto":
                probe_timing.note_probe(memory, step, self.r_max, curvature)
        if self.probe_every == "auto":
            probe_timing.note_step(memory, step)

    def _held_curvature(self, step: Step) -> Tensor:
        """NaN where none is known, which gives `r_max`."""
        memory, rows = step.memory, self._rows(step.tensor_count)
        if len(memory.get("curvature", ())) != rows:
            memory.pop("age", None)
            return torch.full((rows,), math.nan, dtype=torch.float64, device=step.device)
        if not isinstance(held := memory["curvature"], Tensor):  # it comes from a checkpoint
            memory["curvature"] = torch.tensor(held, dtype=torch.float64, device=step.device)
        return memory["curvature"]
