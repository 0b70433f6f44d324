"""Probes in 16 bits, autocast, GradScaler and accelerate."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import acss
from benchmarks.models import mlp
from helpers import assert_same, batches, loss_of, network, snapshot
from stacks import RULES, STEPS, TOLERANCE, in_thirds, optimizer_for, oracle_after

HALVES = [torch.bfloat16, torch.float16]
DATA = batches(STEPS)
DIGITS = [torch.tensor(array) for array in load_digits(return_X_y=True)]


def digits_run(make, precision, activation, steps, seed=0):
    """The stats of each step, with float32 weights or ("weights" or "autocast", a dtype)."""
    torch.manual_seed(seed)
    images, labels = DIGITS
    model, (place, dtype) = mlp(64, 64, 32, 10, activation=activation), precision
    if place == "weights":
        model, images = model.to(dtype), images.to(dtype)
    images = images.to(model[1].weight.dtype) / 8 - 1
    optimizer = make(model.parameters())

    def closure():
        with torch.autocast("cpu", dtype) if place == "autocast" else nullcontext():
            loss = F.cross_entropy(model(images[rows]).float(), labels[rows])
        loss.backward()
        return loss

    stats = []
    for rows in torch.randint(len(images), (steps, 64)):  # noqa: B007
        optimizer.step(closure)
        stats.append(optimizer.stats)
    return stats


FULL = ("weights", torch.float32)
COARSE = [(place, dtype) for place in ("weights", "autocast") for dtype in HALVES]


@pytest.mark.parametrize("r_max", [10.0, 1e9])
@pytest.mark.parametrize("lr", [1e-6, 1e-4, 1e-3, 1e-2, 1e-1])
@pytest.mark.parametrize("precision", COARSE, ids=str)
def test_the_ratio_stays_near_full_precisions(precision, lr, r_max):
    make = partial(acss.Adam if lr < 1e-2 else acss.SGD, lr=lr, step_size=acss.Curvature(r_max))
    if lr >= 1e-2 and r_max > 10:  # uncapped, these steps would be too long to compare
        make = partial(
            make, momentum=1e-9, dampening=0.99, step_size=acss.Curvature(r_max, 1, False)
        )
    full = ("weights", torch.float64) if lr < 1e-4 else FULL  # float32 cannot resolve it either
    right, found = (
        [s.ratio.item() for s in digits_run(make, p, nn.Tanh, 6)] for p in (full, precision)
    )
    assert found == pytest.approx(right, rel=0.25)


each_update_rule = pytest.mark.parametrize("make", [acss.AdamW, partial(acss.SGD, momentum=0.9)])


def auto_rates(make, precision, activation, seed=0):
    stats = digits_run(partial(make, step_size=acss.AutoLR()), precision, activation, 60, seed)
    return torch.stack([s.lr for s in stats[19::20]])


@each_update_rule
@pytest.mark.parametrize("precision", COARSE, ids=str)
def test_auto_lrs_rate_stays_near_float32s(precision, make):
    right, found = (auto_rates(make, p, nn.Tanh).tolist() for p in (FULL, precision))
    assert found == pytest.approx(right, rel=0.25)


@each_update_rule
@pytest.mark.parametrize("place", ["weights", "autocast"])
def test_auto_lrs_rate_is_unbiased_with_relu(place, make):
    """Rounding flips kinks, so single runs drift apart, in either direction."""
    rates = partial(auto_rates, make, activation=nn.ReLU)
    ratios = [rates((place, torch.bfloat16), seed=s) / rates(FULL, seed=s) for s in range(5)]
    assert torch.stack(ratios).median(0).values.tolist() == pytest.approx([1] * 3, rel=0.25)


def scaled_closure(model, x, scaler):
    def closure():
        scaler.scale(loss := loss_of(model, x)).backward()
        return loss

    return closure


@pytest.mark.parametrize(
    ("rule", "clip"),
    [
        *((rule, None) for rule in RULES),
        *((r, 0.1) for r in ("Curvature", "AutoLR", "SharpnessAware")),
    ],
)
def test_grad_scaler(rule, clip):
    model, scaler = network(), torch.amp.GradScaler("cpu", 1024.0, growth_interval=2)
    oracle = oracle_after(rule, model, DATA, clip=clip)
    optimizer = optimizer_for(rule, model.parameters())
    for seed, x in enumerate(DATA):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        acss.measure(optimizer, scaled_closure(model, x, scaler), scaler)
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
    oracle.assert_matches(model.parameters(), TOLERANCE)


@pytest.mark.parametrize("in_probe", [False, True])
@pytest.mark.parametrize("rule", ["Curvature", "Curvature-held"])
def test_an_overflow_in_either_evaluation_skips_and_backs_off(rule, in_probe):
    model, scaler = network(dropout=0, batch_norm=False), torch.amp.GradScaler("cpu", 1024.0)
    oracle = oracle_after(rule, model, DATA)
    optimizer = optimizer_for(rule, model.parameters())
    before = snapshot(optimizer)["params"]

    def overflowing():
        loss = scaled_closure(model, DATA[0], scaler)()
        if optimizer.probing == in_probe:
            model[-1].bias.grad[1] = torch.inf
        return loss

    for index, closure in enumerate(
        [overflowing, *(scaled_closure(model, x, scaler) for x in DATA)]
    ):
        acss.measure(optimizer, closure, scaler)
        scaler.step(optimizer)
        scaler.update()
        if index == 0:
            assert_same(snapshot(optimizer)["params"], before)
    assert (scaler.get_scale(), optimizer.stats.skipped) == (512, 1)
    oracle.assert_matches(model.parameters(), TOLERANCE)


def test_a_closure_passed_through_the_scaler_is_refused():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer, closure = acss.SGD(model.parameters()), scaled_closure(model, DATA[0], scaler)
    closure()
    with pytest.raises(RuntimeError, match=r"acss\.measure\(opt, closure, scaler\)"):
        scaler.step(optimizer, closure)


@pytest.mark.parametrize("rule", RULES)
def test_accelerate_with_accumulation(rule):
    oracle = oracle_after(rule, model := network(), DATA, in_thirds)
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, optimizer_for(rule, model.parameters()))

    def closure(x):
        losses = []
        for part in x.chunk(3):
            accelerator.backward(loss := loss_of(model, part) / 3)
            losses.append(loss.detach())
        return sum(losses)

    for seed, x in enumerate(DATA):
        torch.manual_seed(seed)
        acss.measure(optimizer, partial(closure, x))
        optimizer.step()
        optimizer.zero_grad()
    oracle.assert_matches(model.parameters(), TOLERANCE)


@pytest.mark.parametrize("rule", RULES)
def test_accelerates_own_accumulation_loop(rule):
    oracle = oracle_after(rule, model := network(), DATA, in_thirds)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, optimizer = accelerator.prepare(model, optimizer_for(rule, model.parameters()))
    for index, part in enumerate(DATA.flatten(0, 1).split(4)):
        if index % 3 == 0:
            torch.manual_seed(index // 3)

        def closure():
            accelerator.backward(loss := loss_of(model, part))  # noqa: B023
            return loss

        with accelerator.accumulate(model):
            acss.measure(optimizer, closure)
            optimizer.step()
            optimizer.zero_grad()
    oracle.assert_matches(model.parameters(), TOLERANCE)
    assert model[1].num_batches_tracked == 3 * STEPS


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast_that_starts_later(compiles):
    images, labels = DIGITS[0].float() / 8 - 1, DIGITS[1]
    model = mlp(64, 64, 10, activation=nn.Tanh)
    forward = torch.compile(model, backend="aot_eager") if compiles else model
    optimizer = acss.SGD(model.parameters(), 1e-4, step_size=acss.Curvature(1e9))
    optimizer.register_step_post_hook(lambda *_: model.load_state_dict(start))
    start, ratios = copy.deepcopy(model.state_dict()), []

    def closure(step):
        with torch.autocast("cpu", enabled=step >= 4):
            F.cross_entropy(forward(images).float(), labels).backward()

    for step in range(7):
        optimizer.step(partial(closure, step))
        ratios.append(optimizer.stats.ratio.item())
    assert ratios[4:] == pytest.approx(ratios[:3], rel=0.25)


def test_tf32_stretches_the_probe_only_where_it_rounds(monkeypatch, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    for rounds in (False, True):
        monkeypatch.setattr("acss.probe.rounding._takes_effect", lambda *_, rounds=rounds: rounds)
        model = network(dropout=0).float()
        optimizer, probed = acss.SGD(model.parameters(), 1e-5), []
        start = model[0].weight.detach().clone()

        def closure(model=model, start=start, probed=probed):
            probed.append((model[0].weight - start).norm().item())
            loss_of(model, DATA[0].float()).backward()

        optimizer.step(closure)
        assert (max(probed) > 1e-3) == rounds
