"""What a step-size rule is, and what those for plain gradient descent have in common."""

import math
from typing import Any, ClassVar

from acss.step import Memory as Memory
from acss.step import Step
from acss_kernels.rules import SGD, UpdateRule


class StepSize:
    """A frozen dataclass that turns a step's sums into a scale on the gradient or on lr.

    What it carries between steps goes in `step.memory`, as numbers, lists or tensors. A step can
    still be abandoned after `measure`, so `measure` writes there only what must outlive that.
    """

    probes: ClassVar[bool] = False
    reads_loss: ClassVar[bool] = False
    # Whether a closure may leave out `zero_grad`, as it may with every rule that probes.
    clears_gradients: ClassVar[bool] = False
    # If so, only the ratios between the groups' `lr`, and the shape of their schedule, count.
    finds_its_own_rate: ClassVar[bool] = False
    logged: ClassVar[tuple[str, ...]] = ()  # the fields of `opt.stats` that integrations log

    def probes_every_step(self, memory: Memory) -> bool:
        """If so, the memory for the copy of the weights is kept between steps."""
        return getattr(self, "probe_every", 1) == 1

    def check(self, update_rule: UpdateRule, group: dict[str, Any]) -> None:
        """Raises if the rule has no meaning for this group."""

    def add_group(self, memory: Memory, group: dict[str, Any]) -> None:
        """Called for each group as it is added."""

    def first_memory(self, groups: list[dict[str, Any]]) -> Memory:
        memory: Memory = {}
        for group in groups:
            self.add_group(memory, group)
        return memory

    def is_due(self, memory: Memory, tensor_count: int) -> bool:
        """Whether the coming step probes."""
        return self.probes

    def is_brought_forward(self, memory: Memory, groups: list[dict[str, Any]]) -> bool:
        """Whether the coming step probes although `is_due` said no."""
        return False

    def measure(self, step: Step) -> Any:
        """Probes. The result is passed to `update`."""

    def update(self, step: Step, reading: Any) -> None:
        """Calls `step.update` once. `reading` is None if this step did not probe."""
        raise NotImplementedError

    def for_run_of(self, steps: int) -> "StepSize":
        """An integration tells the run's length. The rule returned carries on with this memory."""
        return self

    def figures(self, memory: Memory) -> dict[str, Any]:
        """The fields of `opt.stats` that the kernels do not write."""
        return {}

    def explain(self, memory: Memory, lr: float) -> str:
        """What `opt.explain()` adds to the figures."""
        return ""


class GradientDescentOnly(StepSize):
    """For rules whose formula gives the length of a step along the gradient."""

    reads_loss: ClassVar[bool] = True
    finds_its_own_rate: ClassVar[bool] = True

    def add_group(self, memory: Memory, group: dict[str, Any]) -> None:
        memory.setdefault("peak_lrs", []).append(float(group["lr"]))

    @staticmethod
    def rates(step: Step) -> tuple[list[float], list[float]]:
        """Each group's lr at its peak and now, in units of the highest peak."""
        lrs, seen = [float(lr) for lr in step.lrs], step.memory.setdefault("peak_lrs", [])
        seen += lrs[len(seen) :]
        peaks = []
        for index, (group, lr) in enumerate(zip(step.groups, lrs, strict=True)):
            # A schedule written by hand leaves no record of its peak but what has been seen.
            seen[index] = max(seen[index], lr)
            peaks.append(
                max(float(group.get("max_lr", 0)), float(group.get("initial_lr", 0)), seen[index])
            )
            if "max_lr" in group:  # OneCycleLR ignores the lr that the optimizer was given
                peaks[-1] = float(group["max_lr"])
        top = max(peaks) or 1.0
        return [peak / top for peak in peaks], [lr / top for lr in lrs]

    def check(self, update_rule: UpdateRule, group: dict[str, Any]) -> None:
        if update_rule is not SGD or group["momentum"]:
            raise ValueError(
                f"step_size={type(self).__name__} sizes a step along the gradient, so it needs "
                "acss.SGD without momentum. AutoLR works with every update rule."
            )

    @staticmethod
    def sign(step: Step) -> int:
        """−1 when the loss is being maximized."""
        if len({bool(group["maximize"]) for group in step.groups}) > 1:
            raise ValueError(
                "maximize must be the same in every group when the loss sizes the step"
            )
        return -1 if step.groups[0]["maximize"] else 1


def require_positive(name: str, value: Any, may_be_infinite: bool = False) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and value > 0 and (may_be_infinite or math.isfinite(value))):
        kind = "positive" if may_be_infinite else "positive, finite"
        raise ValueError(f"{name} must be a {kind} number, not {value!r}")


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
