import io
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import acss
from helpers import assert_same, batches, closure_of, loss_of, network, objective
from oracle import CASES, Oracle
from problems import Problem

ADAMW = partial(acss.AdamW, step_size=acss.AutoLR())
HEAVY_BALL = partial(acss.SGD, momentum=0.9, step_size=acss.AutoLR())
both = pytest.mark.parametrize("make", [ADAMW, HEAVY_BALL], ids=["AdamW", "HeavyBall"])


class Run:
    """Least squares with a noise floor of 0.01, or a separable classification."""

    def __init__(self, make, inputs=20, classifies=False, **options):
        torch.manual_seed(0)
        self.x, self.loss = torch.randn(4000, inputs), F.mse_loss
        self.y, self.model = self.x[:, :1] + 0.1 * torch.randn(4000, 1), nn.Linear(inputs, 1)
        if classifies:
            self.y, self.loss = (self.x[:, 0] > 0).long(), F.cross_entropy
            self.model = nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, 2))
        self.optimizer, self.evaluations = make(self.model.parameters(), **options), 0

    def steps(self, count, scale=1.0, scheduler=None, returns_loss=True):
        """The rate of each step."""

        def closure(rows):
            self.evaluations += 1
            (loss := scale * self.loss(self.model(self.x[rows]), self.y[rows])).backward()
            return loss if returns_loss else None

        rates = []
        for rows in torch.randint(4000, (count, 16)):
            self.optimizer.step(partial(closure, rows))
            rates.append(self.optimizer.stats.lr.item())
            if scheduler:
                scheduler.step()
        return rates

    @property
    def value(self):
        return self.loss(self.model(self.x), self.y).item()


def test_the_first_steps_match_the_oracle(target):
    model, (name, options) = network().to(target.device), CASES["AdamW"]
    optimizer = ADAMW(model.parameters(), backend=target.backend, **options)
    oracle = Oracle(name, model.parameters(), acss.AutoLR(), **options)
    for seed, x in enumerate(batches(13, device=target.device)):
        oracle.step(*objective(model, partial(loss_of, x=x), seed))
        torch.manual_seed(seed)
        optimizer.step(closure_of(model, x))
    assert len(oracle.trend) >= 3
    oracle.assert_matches(model.parameters(), 1e-9)


@pytest.mark.parametrize("case", CASES)
def test_every_update_rule_learns(case):
    name, options = CASES[case]
    options = {k: v for k, v in options.items() if k not in ("maximize", "weight_decay")}
    run = Run(partial(getattr(acss, name), step_size=acss.AutoLR()), **options)
    run.steps(400, scheduler=torch.optim.lr_scheduler.LinearLR(run.optimizer, 1, 0, 400))
    assert run.value < 0.013
    assert run.evaluations < 1.16 * 400


@both
def test_the_size_of_lr_has_no_effect(make):
    assert Run(make, lr=2.0**-20).steps(60) == Run(make, lr=64.0).steps(60)


@pytest.mark.parametrize("scale", [1e-4, 1e9])
def test_the_size_of_the_loss_has_little_effect(scale):
    run = Run(HEAVY_BALL)
    run.steps(400, scale, torch.optim.lr_scheduler.LinearLR(run.optimizer, 1, 0, 400))
    assert run.value < 0.013


@both
def test_maximizing_is_minimizing_the_negative(make):
    assert Run(make, maximize=True).steps(200, scale=-1.0) == Run(make).steps(200)


@pytest.mark.parametrize(
    "schedule",
    [
        partial(
            torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda t: min(t / 50, (400 - t) / 350)
        ),
        partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.5, total_steps=401),
        partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=400),
    ],
)
@both
def test_schedules_shape_the_rate(make, schedule):
    run = Run(make)
    rates = run.steps(400, scheduler=schedule(run.optimizer))
    assert run.value < 0.013 and rates[-1] < 0.01 * max(rates)


def test_groups_keep_their_ratio_and_decay_follows_the_rate():
    fast, slow, idle = (torch.ones(1, dtype=torch.float64, requires_grad=True) for _ in range(3))
    groups = [{"params": [fast]}, {"params": [slow], "lr": 0.25}]
    optimizer = acss.SGD(
        [*groups, {"params": [idle], "weight_decay": 0.5}], 1, step_size=acss.AutoLR()
    )
    optimizer.step(lambda: (fast + slow + 0 * idle).backward())
    moves = [1 - param.item() for param in (fast, slow, idle)]
    assert moves == pytest.approx([3e-6, 0.75e-6, 1.5e-6])


@both
@pytest.mark.parametrize("stop", [5, 13, 450])
def test_resuming_is_bit_for_bit(make, stop):
    first, second = Run(make), Run(make)
    first.steps(stop)
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.model.load_state_dict(weights)
    second.optimizer.load_state_dict(state)
    ends = []
    for run in (first, second):
        torch.manual_seed(1)
        ends.append((run.steps(40), run.model.state_dict()))
    assert_same(*ends)


@both
@pytest.mark.parametrize("scale", [0.0, 1e-12, 1e12, math.inf])
@pytest.mark.parametrize("at", [0, 3, *range(200, 210, 3), 205])
def test_it_survives_a_zero_or_huge_gradient(make, scale, at):
    run = Run(make)
    scheduler = torch.optim.lr_scheduler.LinearLR(run.optimizer, 1, 0, 600)
    run.steps(at, scheduler=scheduler)
    run.steps(1, scale)
    run.steps(600 - at, scheduler=scheduler)
    # The very first gradient has no usual size to be clipped to, and lingers in Adam's state.
    assert run.value < (0.05 if (at, scale) == (0, 1e12) else 0.013)


@both
@pytest.mark.parametrize("returns_loss", [True, False])
def test_momentum_does_not_amplify_noise_without_bound(make, returns_loss):
    run = Run(make, inputs=200)
    run.steps(800, 1.0, torch.optim.lr_scheduler.LinearLR(run.optimizer, 1, 0, 800), returns_loss)
    assert run.value < 0.02


@both
@pytest.mark.parametrize("classifies", [False, True])
def test_it_neither_collapses_nor_runs_away(make, classifies):
    run = Run(make, classifies=classifies)
    rates = run.steps(20_000)
    assert run.value < 0.03
    assert rates[400] / 200 < min(rates[400:]) and max(rates[400:]) < 3 * max(rates[:400])


def test_a_probe_that_keeps_overflowing_is_shortened():
    problem = Problem(
        torch.tensor([2e-4]).double(), lambda w: (1e3 * w - 0.1 * w.sqrt().log() * 2).sum()
    )
    optimizer = acss.SGD([problem.w], step_size=acss.AutoLR())
    problem.run(optimizer, 30)
    assert 0 < optimizer.stats.skipped < 5 and problem.w.item() == pytest.approx(1e-4, rel=0.01)
