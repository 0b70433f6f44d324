import copy
import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import acss
from acss import smoothness
from helpers import assert_same, batches, closure_of, network
from problems import Problem, logistic, quadratic

SEEDS = st.integers(0, 10_000)
KINDS = st.sampled_from(["pointwise", "exact"])
SLACK = 1 + 1e-6


def convex(seed):
    """A random ridge logistic regression, with its f*, ‖x₀ − x*‖² and L."""
    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(2, 30, 4, generator=generator, dtype=torch.float64)
    x *= torch.tensor([0.3, 1, 2, 4])
    problem = logistic(x, (x[:, 1] + noise[:, 0]).sign(), ridge=0.01)
    best = problem.w.detach()
    for _ in range(12):  # Newton's method
        hessian = torch.autograd.functional.hessian(problem.function, best)
        best = best - torch.linalg.solve(hessian, torch.func.grad(problem.function)(best))
    lipschitz = torch.linalg.matrix_norm(x, 2).item() ** 2 / 120 + 0.01
    return problem, problem.function(best).item(), best.square().sum().item(), lipschitz


def record(problem, optimizer, steps=8):
    recorder = smoothness.Recorder(optimizer, path_points=1)
    problem.run(recorder, steps)
    return recorder.segments


def assert_bounded(segments, f_star, bounds, start=math.inf):
    gaps = accumulate((segment.next_loss - f_star for segment in segments), min)
    assert all(min(gap, start) <= bound * SLACK for gap, bound in zip(gaps, bounds, strict=True))


@given(SEEDS)
def test_closed_forms_on_quadratics(seed):
    problem, hessian = quadratic(seed)
    x, d = torch.randn(2, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    segment = smoothness.between([problem.w], problem.closure, [x], [x + d])
    along = (d @ hessian @ d / (d @ d)).item()
    pointwise = 2 * ((hessian @ d).norm() / d.norm()).item()
    assert segment[:3] == pytest.approx((pointwise, along, along))


def test_pointwise_smoothness_does_not_bound_a_non_convex_loss():
    problem = Problem(torch.zeros(1).double(), lambda w: -w.cos().sum())
    ends = [torch.zeros(1).double()], [torch.full((1,), math.pi, dtype=torch.float64)]
    segment = smoothness.between([problem.w], problem.closure, *ends)
    assert (segment.pointwise, segment.exact) == pytest.approx((0, 4 / math.pi**2), abs=1e-12)


@settings(max_examples=15)
@given(SEEDS, st.floats(0.05, 3))
def test_the_smoothness_functions_are_ordered_and_bound_one_step(seed, rate):
    problem, _, _, lipschitz = convex(seed)
    recorder = smoothness.Recorder(torch.optim.SGD([problem.w], rate), path_points=32)
    recorder.step(problem.closure)
    (s,) = recorder.segments
    assert s.rate == pytest.approx(rate)
    assert s.exact <= min(s.pointwise, s.pathwise) * SLACK
    assert max(s.pointwise / 2, s.pathwise) <= lipschitz * SLACK
    for m in s[:3]:
        assert s.next_loss <= s.loss - rate * (1 - rate * m / 2) * s.grad_norm**2 + 1e-12


@settings(max_examples=15)
@given(SEEDS, KINDS, st.floats(0.05, 3))
def test_the_bound_for_any_steps(seed, kind, rate):
    problem, f_star, radius, _ = convex(seed)
    segments = record(problem, torch.optim.SGD([problem.w], rate))
    assert_bounded(segments, f_star, smoothness.any_step_bound(segments, radius, kind))


@settings(max_examples=15)
@given(SEEDS, KINDS)
def test_the_strongly_adapted_bound(seed, kind):
    problem, f_star, radius, _ = convex(seed)
    segments = record(problem, acss.SGD([problem.w], step_size=acss.StronglyAdapted(kind, 1e-8)))
    assert [s.rate * getattr(s, kind) for s in segments] == pytest.approx([1] * len(segments))
    assert_bounded(segments, f_star, smoothness.strongly_adapted_bound(segments, radius, kind))


@settings(max_examples=15)
@given(SEEDS, KINDS, st.floats(1.1, 1.9))
def test_the_polyak_bound(seed, kind, gamma):
    problem, f_star, radius, _ = convex(seed)
    segments = record(problem, acss.SGD([problem.w], step_size=acss.Polyak(f_star, gamma)))
    bounds = smoothness.polyak_bound(segments, radius, kind, gamma)
    assert_bounded(segments, f_star, bounds, start=segments[0].loss - f_star)


@settings(max_examples=15)
@given(SEEDS)
def test_the_lipschitz_bound(seed):
    problem, f_star, radius, lipschitz = convex(seed)
    segments = record(problem, torch.optim.SGD([problem.w], 1 / lipschitz))
    assert_bounded(segments, f_star, smoothness.lipschitz_bound(len(segments), radius, lipschitz))


def test_the_bounds_by_hand():
    segments = [smoothness.Segment(4, 4, 4, 0, 0, grad_norm=2, distance=1)] * 2
    assert smoothness.any_step_bound(segments, 3, "exact") == [4, 2.5]
    assert smoothness.strongly_adapted_bound(segments, 3, "exact") == [6, 3]
    assert smoothness.polyak_bound(segments, 3, "exact", 1.5) == [36, 18]
    assert smoothness.lipschitz_bound(2, 3, 4) == [6, 3]


@pytest.mark.parametrize("make", [torch.optim.Adam, acss.Adam])
def test_recording_leaves_no_trace(make):
    def run(model, records):
        torch.manual_seed(0)
        optimizer = make(model.parameters())
        stepper = smoothness.Recorder(optimizer, 2) if records else optimizer
        for x in batches(3):
            optimizer.zero_grad()
            stepper.step(closure_of(model, x))
        return model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()

    model = network()
    assert_same(run(copy.deepcopy(model), True), run(model, False))


def test_bad_arguments_are_named():
    problem, _ = quadratic(0)
    point = [problem.w.detach()]
    with pytest.raises(ValueError, match="y must have"):
        smoothness.between([problem.w], problem.closure, point, [torch.zeros(2)])
    with pytest.raises(ValueError, match="path_points"):
        smoothness.between([problem.w], problem.closure, point, point, path_points=0)
    with pytest.raises(ValueError, match="gamma"):
        smoothness.polyak_bound([], 1, "exact", 1)
