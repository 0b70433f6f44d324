import io
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import acss
from acss.step_sizes import auto_lr, distance
from acss.step_sizes.survey import examine
from helpers import assert_same, batches, closure_of, loss_of, network, objective
from oracle import CASES, Oracle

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
        self.optimizer = make(self.model.parameters(), **options)

    def steps(self, count, scale=1.0, scheduler=None, lrs=None):
        """The rate of each step."""
        rates = []
        for step, rows in enumerate(torch.randint(4000, (count, 16))):
            if lrs:
                self.optimizer.param_groups[0]["lr"] = lrs(step)
            self.optimizer.zero_grad()
            (scale * self.loss(self.model(self.x[rows]), self.y[rows])).backward()
            self.optimizer.step()
            rates.append(self.optimizer.stats.lr.item())
            if scheduler:
                scheduler.step()
        return rates

    @property
    def value(self):
        return self.loss(self.model(self.x), self.y).item()


def test_the_first_steps_match_the_oracle(target):
    """The closure never clears the gradients."""
    model, (name, options) = network().to(target.device), CASES["AdamW"]
    optimizer = ADAMW(model.parameters(), backend=target.backend, **options)
    oracle = Oracle(name, model.parameters(), acss.AutoLR(), **options)
    for seed, x in enumerate(batches(30, device=target.device)):
        oracle.step(*objective(model, partial(loss_of, x=x), seed))
        torch.manual_seed(seed)
        optimizer.step(closure_of(model, x))
    assert 3 * oracle.distance > 3.3 / 8 * oracle.size / 8  # so the brake is above its floor
    oracle.assert_matches(model.parameters(), 1e-9)


@pytest.mark.parametrize("case", CASES)
def test_every_update_rule_learns(case):
    name, options = CASES[case]
    options = {k: v for k, v in options.items() if k not in ("maximize", "weight_decay")}
    run = Run(partial(getattr(acss, name), step_size=acss.AutoLR(steps=400)), **options)
    run.steps(400, scheduler=torch.optim.lr_scheduler.LinearLR(run.optimizer, 1, 0, 400))
    assert run.value < 0.013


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


def noam(step):
    return min((step + 1) ** -0.5, (step + 1) * 40**-1.5) / 16


@both
def test_an_lr_that_no_step_used_has_no_effect(make):
    by_hand, scheduled = Run(make, lr=1e-9).steps(100, lrs=noam), Run(make, lr=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(scheduled.optimizer, noam)
    assert scheduled.steps(100, scheduler=scheduler) == by_hand
    assert Run(make, lr=50.0).steps(100, lrs=noam) == by_hand


def test_the_rate_does_not_peak_while_the_schedule_still_rises():
    make = partial(acss.AdamW, step_size=acss.AutoLR(steps=600))
    rates = Run(make).steps(90, lrs=lambda step: min(step + 1, 80))
    assert rates[29] < 0.7 * rates[-1] and rates.index(max(rates)) >= 79


def test_steps_at_zero_change_nothing():
    make = partial(acss.SGD, step_size=acss.AutoLR())
    late, at_once = Run(make), Run(make)
    assert late.steps(30, lrs=lambda _: 0.0) == [0.0] * 30
    ends = []
    for run in (late, at_once):
        torch.manual_seed(1)
        ends.append(run.steps(50, lrs=lambda _: 1e-3))
    assert ends[0] == ends[1]


def constant_weights(*shapes, value=0.5):
    return [torch.full(shape, value, dtype=torch.float64, requires_grad=True) for shape in shapes]


def push(optimizer, params):
    """One step on a gradient of ones. Returns how far each tensor moved."""
    before = [param.detach().clone() for param in params]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    return [(old - new).mean().item() for old, new in zip(before, params, strict=True)]


def test_groups_keep_their_ratio_around_the_average_element():
    params = constant_weights((3, 10), (1, 10), (5, 10))
    groups = [{"params": [p], "lr": lr} for p, lr in zip(params, (1, 16, 0), strict=True)]
    moves = push(acss.Adam(groups, eps=0, step_size=acss.AutoLR()), params)
    first_pace = 3.3 / 8 * 0.5 / 8 / 25
    assert moves == pytest.approx([first_pace / 2, first_pace * 8, 0])


def test_max_lr_bounds_every_group_and_keeps_the_schedules_shape():
    params = constant_weights((4, 4), (4, 4))
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": 4}]
    optimizer = acss.Adam(groups, 1, eps=0, step_size=acss.AutoLR(max_lr=1e-6))
    assert push(optimizer, params) == pytest.approx([0.25e-6, 1e-6])
    for group in optimizer.param_groups:
        group["lr"] /= 2
    assert push(optimizer, params) == pytest.approx([0.125e-6, 0.5e-6])
    assert optimizer.stats.ceiling == optimizer.stats.lr


def trained_looking(rows, columns):
    return (torch.randn(rows, columns) * torch.randn(rows, 1).mul(0.3).exp() / 30).requires_grad_()


@pytest.mark.parametrize(
    ("weights", "is_trained"), [(None, True), ("trained", True), ("fresh", False)]
)
def test_it_shows_its_ceiling_and_its_judgement_which_can_be_overruled(weights, is_trained):
    param = trained_looking(1000, 500)
    ceiling = 3.3 / 20 * param.square().mean().sqrt().item() / (10 if is_trained else 1)
    optimizer = acss.AdamW([param], step_size=acss.AutoLR(steps=1200, weights=weights))
    assert optimizer.stats.trained.isnan() and "not taken a step" in optimizer.explain()
    push(optimizer, [param])
    assert optimizer.stats.trained == is_trained
    assert optimizer.stats.ceiling.item() == pytest.approx(ceiling)
    assert f"as {'trained' if is_trained else 'fresh'}" in optimizer.explain()
    assert f"{ceiling:.3g}" in optimizer.explain()


def test_sgd_keeps_slowing_down_on_larger_trained_models():
    """Its step gathers in a few elements, so its length must not grow with their number."""
    ceilings = []
    for rows in (5_000, 20_000):
        optimizer = HEAVY_BALL([param := trained_looking(rows, 1000)])
        push(optimizer, [param])
        ceilings.append(optimizer.stats.ceiling.item())  # for a gradient clipped to one norm
    assert ceilings[1] / ceilings[0] == pytest.approx(0.5, rel=0.05)


def test_fresh_weights_of_every_kind_look_fresh():
    transformers = pytest.importorskip("transformers")  # a GPU runner need not have it
    config = transformers.BertConfig(hidden_size=96, num_hidden_layers=1, vocab_size=50)
    orthogonal = nn.init.orthogonal_(torch.empty(300, 100))
    modules = nn.Conv2d(3, 64, 7), nn.LSTM(8, 64), nn.Embedding(65, 768, padding_idx=0)
    thin = [torch.randn(20000, width) for width in (1, 2, 3, 4) for _ in range(10)]
    params = nn.ModuleList([*modules, transformers.BertModel(config)]).parameters()
    assert not any(examine(tensor).is_trained for tensor in (*params, orthogonal, *thin))


@pytest.mark.parametrize("joins", ["unfrozen", "added", "given a rate"])
def test_a_backbone_that_joins_later_lowers_the_ceiling(joins):
    head, backbone = torch.randn(10, 100, requires_grad=True), trained_looking(2000, 500)
    groups = [{"params": [head]}, {"params": [backbone], "lr": float(joins != "given a rate")}]
    optimizer = acss.AdamW(groups[: 1 + (joins != "added")], 1.0, step_size=acss.AutoLR())
    for _ in range(80):
        push(optimizer, [head, backbone] if joins == "given a rate" else [head])
    assert optimizer.stats.trained == 0
    if joins == "added":
        optimizer.add_param_group(groups[1])
    optimizer.param_groups[1]["lr"] = 1.0
    assert push(optimizer, [head, backbone])[1] < 1e-4 and optimizer.stats.trained == 1


@both
def test_weights_that_start_at_zero_reach_a_distant_minimum(make):
    w = torch.zeros(3, requires_grad=True)
    optimizer, target = make([w], weight_decay=0), torch.tensor([300.0, -100.0, 5.0])
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 600)
    for _ in range(600):
        w.grad = w.detach() - target
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(w.detach(), target, rtol=0, atol=0.1)


def test_weight_decay_stays_stable_as_the_gradient_vanishes():
    (w,) = constant_weights((4, 4))
    optimizer = HEAVY_BALL([w], weight_decay=0.01)
    for scale in [0.0] * 50 + [1e-12] * 200:
        w.grad = torch.full_like(w, scale)
        optimizer.step()
        assert w.abs().max() <= 0.5


@pytest.mark.parametrize("layout", ["sparse", "channels_last", "float64"])
def test_the_sample_does_not_depend_on_how_tensors_are_stored(layout):
    def rates(is_plain):
        torch.manual_seed(0)
        w = torch.randn(500, 4, 3, 3) / 10
        if not is_plain:
            stored = {"channels_last": w.to(memory_format=torch.channels_last), "sparse": w}
            w = stored.get(layout, w.double())
        optimizer, found = acss.Adagrad([w], step_size=acss.AutoLR()), []
        for _ in range(40):
            grad = (w - 1) * (torch.rand(500, 1, 1, 1) < 0.3)
            w.grad = grad.to_sparse(1) if layout == "sparse" and not is_plain else grad
            optimizer.step()
            found.append(optimizer.stats.lr.item())
        return found

    assert rates(is_plain=False) == pytest.approx(rates(is_plain=True), rel=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_the_arithmetic_for_a_gpu_agrees_and_reads_nothing_back(case, monkeypatch):
    def rates(guard):
        name, options = CASES[case]
        run = Run(partial(getattr(acss, name), step_size=acss.AutoLR()), **options)
        run.steps(1)
        with guard:
            return run.steps(20) + run.steps(1, scale=0.0) + run.steps(20, scale=100.0), run

    class NoReading(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            # Reading a 0-d tensor of the rule's would go through one of these.
            assert function.__name__ not in ("__bool__", "__float__")
            return function(*args, **(kwargs or {}))

    expected, _ = rates(torch.enable_grad())
    for module in (auto_lr, distance):
        monkeypatch.setattr(module, "scalar", lambda value: value)
    found, run = rates(NoReading())
    assert found == pytest.approx(expected, rel=1e-5)
    run.steps(1, scale=math.nan)
    assert math.isfinite(run.steps(2)[-1]) and run.optimizer.stats.skipped == 1


@both
@pytest.mark.parametrize("at", [0, 10])
def test_a_skipped_step_leaves_no_mark(make, at):
    ends = []
    for skips in (0, 1):
        run = Run(make)
        run.steps(at)
        run.steps(skips, scale=math.inf)
        torch.manual_seed(1)
        ends.append(run.steps(20))
    assert ends[0] == ends[1]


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
@pytest.mark.parametrize("at", [0, 3, 200])
def test_it_survives_a_zero_or_huge_gradient(make, scale, at):
    run = Run(make)
    scheduler = torch.optim.lr_scheduler.LinearLR(run.optimizer, 1, 0, 600)
    run.steps(at, scheduler=scheduler)
    run.steps(1, scale)
    run.steps(600 - at, scheduler=scheduler)
    # The very first gradient has no usual size to be clipped to, and lingers in Adam's state.
    assert run.value < (0.05 if (at, scale) == (0, 1e12) else 0.013)


@both
def test_momentum_does_not_amplify_noise_without_bound(make):
    run = Run(make, inputs=200)
    run.steps(800, 1.0, torch.optim.lr_scheduler.LinearLR(run.optimizer, 1, 0, 800))
    assert run.value < 0.02


@both
@pytest.mark.parametrize(("inputs", "classifies"), [(1, False), (20, False), (20, True)])
def test_it_neither_collapses_nor_runs_away(make, inputs, classifies):
    run = Run(make, inputs, classifies)
    rates = run.steps(8000)
    assert run.value < 0.03
    assert rates[400] / 200 < min(rates[400:]) and max(rates[400:]) < 3 * max(rates[:400])
