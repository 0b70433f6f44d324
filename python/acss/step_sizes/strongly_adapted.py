import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from acss.step import Step
from acss.step_sizes.base import GradientDescentOnly, require_positive

_MAX_TRIALS = 24
_MAX_FACTOR = 100.0  # between two trials
_MAX_GROWTH = 1e12  # in one search: beyond it the loss counts as linear
_PATH = (1.0, 0.5, 0.25, 0.125)
_RESOLVED = 1000  # rounding errors of the loss that a predicted decrease must exceed


class _Reading(NamedTuple):
    rate: float  # NaN skips the step
    sums: Tensor


@dataclass(frozen=True)
class StronglyAdapted(GradientDescentOnly):
    """Finds the step η with η·M(w, w − η·g) = 1, for a directional smoothness M.

    Args:
        smoothness: "pointwise" (D), "pathwise" (A) or "exact" (H, which needs the loss).
        rtol: how close η·M must come to 1.
    """

    smoothness: Literal["pointwise", "pathwise", "exact"] = "pointwise"
    rtol: float = 1e-2
    probes: ClassVar[bool] = True
    logged: ClassVar[tuple[str, ...]] = ("ratio",)

    def __post_init__(self) -> None:
        if self.smoothness not in ("pointwise", "pathwise", "exact"):
            raise ValueError(
                f"smoothness must be 'pointwise', 'pathwise' or 'exact', not {self.smoothness!r}"
            )
        require_positive("rtol", self.rtol)
        if self.rtol >= 1:
            raise ValueError(f"rtol must be below 1, not {self.rtol}")

    def measure(self, step: Step) -> _Reading:
        peaks, _ = self.rates(step)
        reads_loss = step.loss is not None or self.smoothness == "exact"
        sign = self.sign(step) if reads_loss else 1
        loss = sign * float(step.shared_loss(step.loss)) if reads_loss else 0.0
        sums = step.sums(weights=peaks)
        a = float(sums[0, 0])
        if a == 0 or not math.isfinite(a + loss):
            return _Reading(0.0 if math.isfinite(a + loss) else math.nan, sums)
        rounding = torch.finfo(step.coarsest_dtype()).eps * abs(loss)
        probed = {}

        @cache
        def probe(rate: float) -> tuple[float, float, float]:
            """Σ(g − g′)²/Σg², Σg(g − g′)/Σg², and the rise of the loss."""
            there = step.probe([rate * peak for peak in peaks])
            probed[rate] = step.sums(weights=peaks)
            _, b, c = probed[rate][0].tolist()
            return b / a, c / a, sign * float(step.shared_loss(there)) - loss if reads_loss else 0.0

        def product(rate: float, path: tuple[float, ...] = (1.0,)) -> float:
            """η·M, or infinity where the step is plainly too long."""
            b, c, rise = probe(rate)
            # M bounds only a convex loss, so a step that raises the loss is refused outright.
            if not math.isfinite(b + rise) or rise > 8 * rounding:
                return math.inf
            if self.smoothness == "pointwise":
                return 2 * math.sqrt(b)
            if self.smoothness == "pathwise":
                return max(probe(rate * t)[1] / t for t in path)
            # Once the loss cannot resolve H, the gradients give its value on a quadratic.
            return (
                2 * abs(rise + rate * a) / (rate * a) if rate * a > _RESOLVED * rounding else abs(c)
            )

        start = step.memory.get("rate") or min(1.0, 1 / math.sqrt(a))
        rate = _solve(product, start, self.rtol)
        if self.smoothness == "pathwise" and rate:
            rate = _solve(lambda rate: product(rate, _PATH), rate, self.rtol)
        step.forget_overflow()  # the search has backed off from any
        return _Reading(rate, probed.get(rate, sums))

    def update(self, step: Step, reading: _Reading | None) -> None:
        rate, sums = reading or (0.0, step.sums())
        scale = sums.new_full((), rate)
        if not step.has_probed:  # the gradient may have been edited since it was measured
            scale += 0 * step.sums()[0, 0]
        step.update(sums, self.rates(step)[1], lr_scale=scale, measured=sums)
        if rate > 0 and step.was_taken():
            step.memory["rate"] = rate


def _solve(product: Callable[[float], float], start: float, rtol: float) -> float:
    """The η with product(η) = 1: η ← 1/M first, then a secant in log η, kept within a bracket.

    Without a root it returns the longest trial that was too short, or on a linear loss `start`.
    """
    rate, short, long = start, 0.0, math.inf
    previous: tuple[float, float] | None = None
    for trial in range(_MAX_TRIALS):
        value = product(rate)
        if abs(value - 1) <= rtol:
            return rate
        short, long = (rate, long) if value < 1 else (short, rate)
        if long == math.inf and short >= _MAX_GROWTH * start:
            break
        if long <= short * (1 + rtol / 8):  # a kink, or rounding noise
            return short
        limit = math.log(_MAX_FACTOR)
        move = limit if value < 1 else -limit / 2
        if 0 < value < math.inf:
            x, y = math.log(rate), math.log(value)
            slope = (y - previous[1]) / (x - previous[0]) if previous and x != previous[0] else 1.0
            move = min(max(-y / slope, -limit), limit) if slope > 0 else move
            previous = x, y
        rate *= math.exp(move)
        # A secant can creep along one side of a bracket, so late trials alternate with bisection.
        if short > 0 and long < math.inf and (not short < rate < long or (trial > 6 and trial % 2)):
            rate = math.sqrt(short) * math.sqrt(long)
    return start if long == math.inf else short
