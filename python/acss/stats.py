"""The last step's figures, which the kernels write on the device, and their warnings."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acss_kernels.layout import CPU, Status

_PATIENCE = 10  # steps in a row before a warning
_STALLED_BELOW = 0.1  # times eps, where a step is a tenth of its usual size


@dataclass(frozen=True)
class Stats:
    """0-d device tensors. A figure that the step-size rule does not measure is NaN."""

    grad_norm: Tensor  # ‖g‖
    grad_change: Tensor  # ‖g − g′‖
    ratio: Tensor  # ‖g‖/‖g − g′‖, after Curvature's cap
    lr: Tensor  # the learning rate that the first group's update ran with
    ceiling: Tensor  # the most that AutoLR would have let it be
    trained: Tensor  # 1 if AutoLR takes the weights as trained, and 0 if as fresh
    capped: Tensor  # steps so far on which r_max was active
    skipped: Tensor  # steps so far that were skipped as non-finite
    probed: Tensor  # whether the last step probed
    probes: Tensor  # steps so far that did


class Arriving:
    """Numbers on their way from a GPU. Reading them waits only for the work that came before."""

    def __init__(self, values: Tensor) -> None:
        self._copy = values.to(CPU, non_blocking=True)
        self._event = torch.cuda.current_stream(values.device).record_event()

    def has_arrived(self) -> bool:
        return self._event.query()

    def tolist(self) -> list[float]:
        self._event.synchronize()
        return self._copy.tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.tolist(),)


class StatsBuffer:
    _has_probed, _probes = False, 0

    def __init__(self) -> None:
        self.restart()
        self._steps = self._stalled_reviews = 0
        self._has_warned_of_skips = False
        self._in_flight: Arriving | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_flight": None}

    def restart(self, capped: int = 0, skipped: int = 0, probes: int = 0) -> None:
        self._has_probed, self._probes = False, probes
        values = [math.nan] * len(Status)
        values[Status.CAPPED], values[Status.SKIPPED], values[Status.SKIP_STREAK] = (
            capped,
            skipped,
            0,
        )
        # The first step moves it to the parameters' device.
        with torch.inference_mode(False):
            self.values = torch.tensor(values, dtype=torch.float64, device=CPU)

    def snapshot(self, figures: dict[str, Any]) -> Stats:
        """`figures` are the step-size rule's own."""
        values = self.values.clone()

        def figure(name: str) -> Tensor:
            return values.new_zeros(()) + figures.get(name, math.nan)

        return Stats(
            grad_norm=values[Status.GRAD_NORM],
            grad_change=values[Status.GRAD_CHANGE],
            ratio=values[Status.RATIO],
            lr=values[Status.LR],
            ceiling=figure("ceiling"),
            trained=figure("trained"),
            capped=values[Status.CAPPED].long(),
            skipped=values[Status.SKIPPED].long(),
            probed=values.new_full((), self._has_probed, dtype=torch.bool),
            probes=values.new_full((), self._probes, dtype=torch.long),
        )

    def note_probing(self, has_probed: bool) -> None:
        self._has_probed = has_probed
        self._probes += has_probed

    def norms_for_later(self) -> list[float] | Arriving:
        """The last step's ‖g‖ and ‖g − g′‖."""
        if self.values.is_cpu:
            return self.values.tolist()[Status.GRAD_NORM : Status.GRAD_CHANGE + 1]
        return Arriving(self.values[Status.GRAD_NORM : Status.GRAD_CHANGE + 1])

    def counts(self) -> tuple[int, int, int]:
        values = self.values.tolist()
        return int(values[Status.CAPPED]), int(values[Status.SKIPPED]), self._probes

    def review_step(self, eps_norm: Callable[[], float]) -> None:
        """Warns of a run of steps that do nothing. `eps_norm` is that of a gradient of all eps."""
        if self.values.is_cpu:
            self._review(self.values.tolist(), eps_norm)
            return
        # Never waits for a GPU: every few steps, looks at a copy that has already arrived.
        self._steps += 1
        if self._steps % _PATIENCE or torch.cuda.is_current_stream_capturing():
            return
        if self._in_flight is not None and self._in_flight.has_arrived():
            self._review(self._in_flight.tolist(), eps_norm)
            self._in_flight = None
        if self._in_flight is None:
            self._in_flight = Arriving(self.values)

    def _review(self, values: list[float], eps_norm: Callable[[], float]) -> None:
        streak = values[Status.SKIP_STREAK]
        if streak >= _PATIENCE and not self._has_warned_of_skips:
            _warn(f"acss has skipped {streak:.0f} steps in a row: {_cause_of_skips(values)}.")
        self._has_warned_of_skips = streak >= _PATIENCE

        fed, norm = values[Status.FED_NORM], values[Status.GRAD_NORM]
        is_stalled = fed < norm and fed < _STALLED_BELOW * eps_norm() < norm
        if self._stalled_reviews < _PATIENCE:  # one warning is enough
            self._stalled_reviews = self._stalled_reviews + 1 if is_stalled else 0
            if self._stalled_reviews == _PATIENCE:
                _warn(_stall_message(values))


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _cause_of_skips(values: list[float]) -> str:
    if not math.isfinite(values[Status.GRAD_NORM]):
        return "the gradient is not finite. Check the data, the loss and any loss scale"
    if not math.isfinite(values[Status.LR]):
        return "the loss is not finite"
    if values[Status.GRAD_CHANGE] == 0:
        return "the probe did not change the gradient, so the ratio is infinite. Set an r_max"
    return "the gradient at the probe's point is not finite. Try a lower lr"


def _stall_message(values: list[float]) -> str:
    message = (
        f"The step-size rule has scaled the gradient's norm from {values[Status.GRAD_NORM]:.2g} to "
        f"{values[Status.FED_NORM]:.2g}, which puts its entries far below the optimizer's eps, so "
        "the weights hardly move. "
    )
    if values[Status.RATIO] < 1:
        return message + (
            f"The ratio is {values[Status.RATIO]:.2g}, because the probe w − lr·g lands far away. "
            "Lower lr, average the loss rather than summing it, or normalize the inputs."
        )
    return message + "Lower eps, or let the rule leave more of the gradient."
