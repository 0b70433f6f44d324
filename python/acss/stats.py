"""The last step's figures, which the kernels write on the device."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acss_kernels.table import CAPPED, CPU, GRAD_NORM, LR, SKIP_STREAK, SKIPPED, new_stats

_SKIPS_BEFORE_WARNING = 10


@dataclass(frozen=True)
class Stats:
    """0-d device tensors. A figure that the step-size rule does not measure is NaN."""

    grad_norm: Tensor  # ‖g‖
    grad_change: Tensor  # ‖g − g′‖
    ratio: Tensor  # ‖g‖/‖g − g′‖, after Curvature's cap
    lr: Tensor  # the learning rate that the first group's update ran with
    capped: Tensor  # steps so far on which r_max was active
    skipped: Tensor  # steps so far that were skipped as non-finite


class StatsBuffer:
    def __init__(self) -> None:
        self.values = new_stats(CPU)  # moved to the parameters' device by the first step
        self._has_warned = False
        self._steps = 0
        self._in_flight: tuple[Tensor, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_flight": None}

    def snapshot(self) -> Stats:
        values = self.values.clone()
        return Stats(*values[:CAPPED].unbind(), *values[CAPPED:SKIP_STREAK].long().unbind())

    def counts(self) -> tuple[int, ...]:
        return tuple(self.values[CAPPED:SKIP_STREAK].long().tolist())

    def restart(self, counts: Sequence[int]) -> None:
        self.values = new_stats(self.values.device)
        self.values[CAPPED], self.values[SKIPPED] = counts

    def review_step(self) -> bool:
        """Warns of a run of skips. Returns whether this step is known to have been skipped."""
        if self.values.is_cpu:
            return self._review(self.values.tolist())
        # Never waits for a GPU: every few steps, looks at a copy that has already arrived.
        self._steps += 1
        is_turn = self.values.is_cuda and self._steps % _SKIPS_BEFORE_WARNING == 0
        if is_turn and not torch.cuda.is_current_stream_capturing():
            if self._in_flight is not None and self._in_flight[1].query():
                self._review(self._in_flight[0].tolist())
                self._in_flight = None
            if self._in_flight is None:
                copy = self.values.to("cpu", non_blocking=True)
                self._in_flight = copy, torch.cuda.current_stream(self.values.device).record_event()
        return False

    def _review(self, values: list[float]) -> bool:
        streak = values[SKIP_STREAK]
        if streak >= _SKIPS_BEFORE_WARNING and not self._has_warned:
            message = f"acss has skipped {streak:.0f} steps in a row: {_cause(values)}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._has_warned = streak >= _SKIPS_BEFORE_WARNING
        return streak > 0


def _cause(values: list[float]) -> str:
    if not math.isfinite(values[GRAD_NORM]):
        return "the gradient is not finite. Check the data, the loss and any loss scale"
    if math.isfinite(values[LR]):
        return "the gradient at the probe's point is not finite. Try a lower lr"
    return "the loss is not finite"
