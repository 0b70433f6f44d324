"""Polyak and StronglyAdapted: reference values, closed forms and awkward losses."""

import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import acss
from benchmarks import local_data
from helpers import assert_same
from problems import Problem, logistic, quadratic

KINDS = ["pointwise", "pathwise", "exact"]


class Reference(NamedTuple):
    name: str
    ridge: float
    f_star: float
    gaps: dict  # after ten steps


REFERENCES = [
    Reference("ionosphere", 0, 0.112847294174763,
              {"pointwise": 1.272447e-1, "exact": 1.190630e-1, 1.5: 1.841268e-1, 1: 1.534102e-1}),
    Reference("ionosphere", 1e-3, 0.167805569855166,
              {"pointwise": 7.555780e-2, "exact": 6.782965e-2, 1.5: 8.708894e-2, 1: 3.785588e-2}),
    Reference("mammographic", 0, 0.439320486460590,
              {"pointwise": 4.646143e-3, "exact": 1.863895e-3, 1.5: 4.294536e-4, 1: 1.741167e-3}),
]  # fmt: skip


@pytest.mark.parametrize("rule", ["pointwise", "exact", 1.5, 1])
@pytest.mark.parametrize("reference", REFERENCES, ids=lambda r: f"{r.name}-{r.ridge}")
def test_reference_values(data, reference, rule):
    problem = logistic(*local_data.logistic_problem(data, reference.name), reference.ridge)
    step_size = (
        acss.StronglyAdapted(rule, rtol=1e-10)
        if rule in KINDS
        else acss.Polyak(reference.f_star, rule)
    )
    problem.run(acss.SGD([problem.w], step_size=step_size), 10)
    assert problem.value() - reference.f_star == pytest.approx(reference.gaps[rule], rel=2e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_closed_forms_on_a_quadratic(target, kind):
    problem, hessian = quadratic(seed=0, device=target.device)
    rule = acss.StronglyAdapted(kind, rtol=1e-9)
    optimizer = acss.SGD([problem.w], lr=123.0, step_size=rule, backend=target.backend)
    for _ in range(2):
        before = problem.w.detach().clone()
        g = hessian @ before
        rate = g @ g / (g @ hessian @ g)
        if kind == "pointwise":
            rate = g.norm() / (2 * (hessian @ g).norm())
        optimizer.step(problem.closure)
        torch.testing.assert_close(problem.w.detach(), before - rate * g, rtol=1e-7, atol=1e-9)
        assert optimizer.stats.lr.item() == pytest.approx(rate.item(), rel=1e-7)


@pytest.mark.parametrize("kind", ["pointwise", "exact"])
@pytest.mark.parametrize("name", ["ionosphere", "mammographic"])
def test_the_search_averages_at_most_three_probes(data, name, kind):
    problem = logistic(*local_data.logistic_problem(data, name))
    problem.run(acss.SGD([problem.w], step_size=acss.StronglyAdapted(kind)), 100)
    assert problem.evaluations <= 100 * (1 + 3)


AWKWARD = {
    "flat": lambda w: (0 * w).sum() + 1,
    "linear": lambda w: w.sum(),
    "concave": lambda w: -w.square().sum(),
    "wavy": lambda w: -(3 * w).cos().sum(),
    "kinked": lambda w: w.abs().sum(),
    "walled": lambda w: (w - (w - 0.5).log() / 100).sum(),
    "converged": lambda w: (w - w.detach() + 1e-9).square().sum() + 1e3,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", AWKWARD)
def test_the_search_ends_sensibly(name, kind, dtype):
    problem = Problem(torch.tensor([1.0, 0.7], dtype=dtype), AWKWARD[name])
    optimizer = acss.SGD([problem.w], step_size=acss.StronglyAdapted(kind))
    for _ in range(5):
        before, loss, problem.evaluations = problem.w.detach().clone(), problem.value(), 0
        optimizer.step(problem.closure)
        assert problem.evaluations <= (26 if kind != "pathwise" else 125)
        assert problem.value() <= loss + 1e-6 * abs(loss)
        assert (problem.w - before).abs().max() < 100
    if name in ("linear", "wavy", "kinked", "walled"):
        assert problem.value() < AWKWARD[name](torch.tensor([1.0, 0.7]))


def test_a_search_that_raises_restores_the_weights():
    problem, _ = quadratic(seed=1)
    optimizer = acss.SGD([problem.w], step_size=acss.StronglyAdapted(rtol=1e-9))
    before = problem.w.detach().clone()

    def closure():
        if problem.evaluations == 2:
            raise MemoryError
        return problem.closure()

    with pytest.raises(MemoryError):
        optimizer.step(closure)
    assert_same(problem.w.detach(), before)


@given(st.floats(-2, 5), st.floats(0.1, 1.9), st.floats(1e-3, 10), st.booleans())
def test_polyaks_formula(f_star, gamma, max_step, maximize):
    sign = -1 if maximize else 1
    problem = Problem(torch.tensor([1.0, 2.0]).double(), lambda w: sign * w.square().sum() / 2)
    rule = acss.Polyak(sign * f_star, gamma, max_step)
    acss.SGD([problem.w], lr=7.0, maximize=maximize, step_size=rule).step(problem.closure)
    rate = min(max_step, gamma * max(2.5 - f_star, 0) / 5)
    assert problem.w.tolist() == pytest.approx([1 - rate, 2 - 2 * rate], abs=1e-12)


def test_polyak_takes_no_wild_step_at_the_optimum():
    problem = Problem(torch.tensor([1e-12]), lambda w: w.square().sum() + 0.1)
    acss.SGD([problem.w], step_size=acss.Polyak(f_star=0.1)).step(problem.closure)
    assert abs(problem.w.item()) <= 1.1e-12


@pytest.mark.parametrize("rule", [acss.Polyak(), acss.StronglyAdapted()], ids=repr)
def test_a_non_finite_loss_skips_the_step(rule):
    problem = Problem(torch.ones(2), lambda w: w.sum() + math.inf)
    optimizer = acss.SGD([problem.w], step_size=rule)
    optimizer.step(problem.closure)
    assert problem.w.tolist() == [1, 1] and optimizer.stats.skipped == 1


@pytest.mark.parametrize("rule", [acss.Polyak(), acss.StronglyAdapted(rtol=1e-9)], ids=repr)
def test_only_the_ratios_and_the_schedule_of_lr_count(rule):
    def moves(lr, shape):
        params = [torch.ones(2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        groups = [{"params": params[:1]}, {"params": params[1:], "lr": lr / 4}]
        optimizer = acss.SGD(groups, lr, step_size=rule)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: shape)
        optimizer.step(lambda: (loss := torch.cat(params).square().sum(), loss.backward())[0])
        return 1 - torch.cat(params).detach()

    full = moves(1e-3, 1)
    assert (full[0] / full[2]).item() == pytest.approx(4)
    torch.testing.assert_close(moves(50.0, 0.5), full / 2)


@pytest.mark.parametrize("rule", [acss.Polyak(), acss.StronglyAdapted("exact")], ids=repr)
def test_a_missing_loss_is_named(rule):
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="needs the loss"):
        acss.SGD([w], step_size=rule).step(lambda: w.square().sum().backward())
    assert w.tolist() == [1, 1]


@pytest.mark.parametrize("rule", [acss.Polyak(), acss.StronglyAdapted()], ids=repr)
def test_update_rules_without_meaning_are_refused(rule):
    params = [torch.ones(2, requires_grad=True)]
    with pytest.raises(ValueError, match="SGD without momentum"):
        acss.Adam(params, step_size=rule)
    with pytest.raises(ValueError, match="SGD without momentum"):
        acss.SGD(params, momentum=0.9, step_size=rule)
