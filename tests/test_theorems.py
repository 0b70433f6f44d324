"""The ACSS paper's theorems, in the forms in which they hold."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import acss
from helpers import handing_over
from problems import Problem, quadratic

SEEDS, MU, SPREAD, LR = (
    st.integers(0, 10_000),
    st.floats(0.1, 2),
    st.floats(1, 30),
    st.floats(1e-4, 0.1),
)
SLACK = 1 + 1e-8


def capped_as_the_theorems_ask(problem, lr, mu, lipschitz, normalize):
    rule = acss.Curvature(r_max=2 / (lr * (mu + lipschitz)), normalize=normalize)
    return acss.SGD([problem.w], lr, step_size=rule)


@given(SEEDS, MU, SPREAD, LR, st.booleans())
def test_1_the_step_size_is_bounded(seed, mu, spread, lr, normalize):
    problem, _ = quadratic(seed, mu, lipschitz := mu * spread)
    optimizer = capped_as_the_theorems_ask(problem, lr, mu, lipschitz, normalize)
    for _ in range(5):
        optimizer.step(problem.closure)
        assert 1 / lipschitz / SLACK <= lr * optimizer.stats.ratio <= 2 / (mu + lipschitz) * SLACK


@given(SEEDS, MU, SPREAD, LR)
def test_2_the_unnormalised_step_converges_linearly(seed, mu, spread, lr):
    problem, _ = quadratic(seed, mu, mu * spread)
    optimizer = capped_as_the_theorems_ask(problem, lr, mu, mu * spread, normalize=False)
    start = problem.w.square().sum().item()
    for step in range(1, 11):
        optimizer.step(problem.closure)
        assert problem.w.square().sum() <= (1 - spread**-2) ** step * start * SLACK + 1e-18


def test_2_is_false_for_the_normalised_step():
    problem = Problem(torch.tensor([1.3], dtype=torch.float64), lambda w: w.square().sum() / 2)
    optimizer, iterates = acss.SGD([problem.w], 0.01, step_size=acss.Curvature(100)), []
    for _ in range(40):
        optimizer.step(problem.closure)
        iterates.append(problem.w.item())
    assert iterates == pytest.approx([0.3, -0.7] * 20)


def distance_under_perturbation(seed, mu, lipschitz, lr, share):
    """How far errors of share·‖g‖ in both gradients move one normalised step, and the bound."""
    problem, hessian = quadratic(seed, mu, lipschitz)
    start = problem.w.detach().clone()
    g = hessian @ start
    errors = torch.randn(
        2, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed + 1)
    )
    errors *= share * g.norm() / errors.norm(dim=1, keepdim=True)
    ends = []
    for error, probe_error in (0 * errors, errors):
        problem.w.data.copy_(start)
        optimizer = capped_as_the_theorems_ask(problem, lr, mu, lipschitz, normalize=True)
        probe_g = hessian @ (start - lr * g) + probe_error
        optimizer.step(handing_over(optimizer, [problem.w], [g + error], [probe_g]))
        ends.append(problem.w.detach().clone())
    return (ends[0] - ends[1]).norm(), 4 * 2 / (mu + lipschitz) * share / (1 - share)


@given(SEEDS, MU, SPREAD, st.floats(1, 5), st.floats(1e-4, 0.5))
def test_3_holds_for_a_probe_as_long_as_the_largest_step(seed, mu, spread, length, share):
    lr = length * 2 / (mu + mu * spread)
    distance, bound = distance_under_perturbation(seed, mu, mu * spread, lr, share)
    assert distance <= bound


def test_3_is_false_for_a_short_probe():
    """The errors then swamp g − g′, and with it the ratio."""
    distance, bound = distance_under_perturbation(0, 1, 4, lr=1e-3, share=0.01)
    assert distance > 10 * bound


@given(SEEDS, LR, LR, st.booleans())
def test_4_the_uncapped_step_does_not_depend_on_lr(seed, first_lr, second_lr, normalize):
    ends = []
    for lr in (first_lr, second_lr):
        problem, _ = quadratic(seed)
        problem.run(acss.SGD([problem.w], lr, step_size=acss.Curvature(1e12, 1, normalize)), 3)
        ends.append(problem.w)
    torch.testing.assert_close(*ends, rtol=1e-6, atol=1e-8)
