"""Directional smoothness between two points of a model, along a run, and the bounds it gives.

With d = y − x and g = ∇f(x), following Mishkin, Khaled, Wang, Defazio and Gower:

    pointwise  D = 2‖∇f(y) − g‖ / ‖d‖
    pathwise   A = sup over t in (0, 1] of ⟨∇f(x + t·d) − g, d⟩ / (t‖d‖²)
    exact      H = 2·|f(y) − f(x) − ⟨g, d⟩| / ‖d‖²
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from acss.parameters import Parameters
from acss.probe.gradients import Gradients
from acss.probe.prober import Prober
from acss.step_sizes.base import require_count

Kind = Literal["pointwise", "pathwise", "exact"]


class Segment(NamedTuple):
    """A move from x to y. D, A and H are NaN if the two are the same point."""

    pointwise: float
    pathwise: float
    exact: float
    loss: float  # f(x)
    next_loss: float  # f(y)
    grad_norm: float  # ‖∇f(x)‖
    distance: float  # ‖y − x‖

    @property
    def rate(self) -> float:
        """The η of a gradient step of this length."""
        return self.distance / self.grad_norm if self.grad_norm else 0.0


def between(
    params: Iterable[Tensor],
    closure: Callable[[], Any],
    x: Sequence[Tensor],
    y: Sequence[Tensor],
    path_points: int = 8,
) -> Segment:
    """Measures D, A and H between two settings of `params`, leaving no trace.

    The closure calls `backward` and returns the loss. It runs `path_points` + 2 times with the
    same random numbers, since A is taken over that many evenly spaced points.
    """
    require_count("path_points", path_points)
    parameters = Parameters([{"params": list(params)}])
    for name, point in (("x", x), ("y", y)):
        if [tensor.shape for tensor in point] != [param.shape for param in parameters.tensors]:
            raise ValueError(f"{name} must have one tensor for each of params, of the same shape")
    with _rehearsed(parameters, closure) as prober:
        return _measure(prober, x, y, path_points)


class Recorder:
    """Steps any optimizer, and keeps a `Segment` for each step."""

    def __init__(self, optimizer: torch.optim.Optimizer, path_points: int = 8) -> None:
        require_count("path_points", path_points)
        self.optimizer, self.path_points = optimizer, path_points
        self.segments: list[Segment] = []

    def step(self, closure: Callable[[], Any]) -> Any:
        parameters = Parameters(self.optimizer.param_groups)
        x = [param.detach().clone() for param in parameters.tensors]
        with _rehearsed(parameters, closure) as prober:
            loss = self.optimizer.step(closure)
            y = [param.detach().clone() for param in parameters.tensors]
            self.segments.append(_measure(prober, x, y, self.path_points))
        return loss


@contextmanager
def _rehearsed(parameters: Parameters, closure: Callable[[], Any]) -> Iterator[Prober]:
    """A prober whose replays see the closure as it is now, whatever runs in between."""
    gradients = Gradients()
    gradients.are_overwritten = True  # copying them costs little beside so many evaluations
    prober = Prober(gradients, [])
    prober.begin(parameters, closure)
    try:
        prober.rehearse(closure, records=True)
        yield prober
    finally:
        prober.close()


def _dot(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> float:
    products = [(x.conj() * y).sum().real for x, y in zip(xs, ys, strict=True)]
    return math.fsum(float(getattr(p, "full_tensor", p.clone)()) for p in products)


def _wide(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    return dense.to(torch.promote_types(dense.dtype, torch.float64), copy=True)


@torch.no_grad()
def _measure(prober: Prober, x: Sequence[Tensor], y: Sequence[Tensor], path_points: int) -> Segment:
    params = prober.journal.parameters.tensors
    origin = [_wide(tensor) for tensor in x]
    d = [_wide(end) - start for start, end in zip(origin, y, strict=True)]
    weights = [param.clone() for param in params]

    def evaluate(t: float) -> tuple[float, list[Tensor]]:
        for param, start, move in zip(params, origin, d, strict=True):
            param.copy_(start + t * move)
        loss, found, _ = prober.replay(params)
        if loss is None:
            raise ValueError("the closure must return the loss")
        pairs = zip(found, d, strict=True)
        return float(loss), [torch.zeros_like(m) if g is None else _wide(g) for g, m in pairs]

    with prober.signals:
        try:
            (loss, g), squared, slopes = evaluate(0), _dot(d, d), []
            for index in range(1, path_points + 1):
                next_loss, there = evaluate(index / path_points)
                change = [after - before for before, after in zip(g, there, strict=True)]
                slopes.append(_dot(change, d) * path_points / index)
        finally:
            for param, weight in zip(params, weights, strict=True):
                param.copy_(weight)
    inverse = 1 / squared if squared else math.nan
    return Segment(
        2 * math.sqrt(_dot(change, change) * inverse),
        max(slopes) * inverse,
        2 * abs(next_loss - loss - _dot(g, d)) * inverse,
        *(loss, next_loss, math.sqrt(_dot(g, g)), math.sqrt(squared)),
    )


# Entry K − 1 of each bound limits the smallest f − f* within K gradient steps on a convex f.
# `radius_squared` is ‖x₀ − x*‖², and steps that did not move add nothing.


def _running_sum(segments: Sequence[Segment], term: Callable[[Segment], float]) -> list[float]:
    return list(accumulate(term(segment) if segment.distance else 0.0 for segment in segments))


def _divide(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.inf


def any_step_bound(segments: Sequence[Segment], radius_squared: float, kind: Kind) -> list[float]:
    """[R₀ + Σ η²(η·M − 1)‖g‖²] / (2 Σ η), for any step sizes."""
    excess = _running_sum(segments, lambda s: s.distance**2 * (s.rate * getattr(s, kind) - 1))
    rates = _running_sum(segments, lambda s: s.rate)
    return [_divide(radius_squared + e, 2 * rate) for e, rate in zip(excess, rates, strict=True)]


def strongly_adapted_bound(
    segments: Sequence[Segment], radius_squared: float, kind: Kind
) -> list[float]:
    """R₀ / (2 Σ 1/M), for steps with η·M = 1."""
    totals = _running_sum(segments, lambda s: _divide(1, getattr(s, kind)))
    return [_divide(radius_squared, 2 * total) for total in totals]


def polyak_bound(
    segments: Sequence[Segment], radius_squared: float, kind: Kind, gamma: float
) -> list[float]:
    """γ / (2(γ − 1)(2 − γ)) · R₀ / Σ 1/M, for Polyak steps. It counts x₀ among the iterates."""
    if not 1 < gamma < 2:
        raise ValueError(f"gamma must lie strictly between 1 and 2, not {gamma}")
    factor = gamma / ((gamma - 1) * (2 - gamma))
    return [factor * bound for bound in strongly_adapted_bound(segments, radius_squared, kind)]


def lipschitz_bound(steps: int, radius_squared: float, lipschitz: float) -> list[float]:
    """L·R₀ / (2K), for steps of 1/L."""
    return [lipschitz * radius_squared / (2 * k) for k in range(1, steps + 1)]
