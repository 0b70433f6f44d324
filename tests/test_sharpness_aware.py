"""SAM. The tests of each training stack run it too, from `stacks.RULES`."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

import acss
from helpers import (
    assert_same,
    batches,
    closure_of,
    handing_over,
    loss_of,
    network,
    objective,
    snapshot,
)
from oracle import CASES, Oracle

SAM = acss.SharpnessAware(0.3)
each_interface = pytest.mark.parametrize("measures", [False, True], ids=["closure", "measure"])


def step(optimizer, closure, measures):
    if measures:
        acss.measure(optimizer, closure)
    optimizer.step(None if measures else closure)


@pytest.mark.parametrize("case", CASES)
def test_every_update_rule_matches_the_oracle(case, target):
    model, (name, options) = network().to(target.device), CASES[case]
    oracle = Oracle(name, model.parameters(), SAM, **options)
    make = partial(getattr(acss, name), step_size=SAM, backend=target.backend, **options)
    optimizer = make(model.parameters())
    for seed, x in enumerate(batches(2, device=target.device)):
        oracle.step(*objective(model, partial(loss_of, x=x), seed))
        torch.manual_seed(seed)
        step(optimizer, closure_of(model, x), measures=seed)
    oracle.assert_matches(model.parameters(), 1e-9)
    assert model[1].num_batches_tracked == 2 == optimizer.stats.probes


@each_interface
def test_one_step_by_hand(measures):
    """On ‖w‖²/2 from (3, 4), the probe is at 1.2·w."""
    w = torch.tensor([3.0, 4.0], requires_grad=True)
    optimizer = acss.SGD([w], lr=0.5, step_size=acss.SharpnessAware(1.0))
    step(optimizer, lambda: (w.square().sum() / 2).backward(), measures)
    assert w.grad.tolist() == pytest.approx([3.6, 4.8]) and w.tolist() == pytest.approx([1.2, 1.6])
    assert optimizer.stats.grad_norm.item() == pytest.approx(6)


@each_interface
@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("in_probe", [False, True])
def test_a_non_finite_gradient_in_either_evaluation_skips(measures, value, in_probe):
    params, good, bad = [torch.ones(3)], [torch.ones(3)], [torch.tensor([1, value, 1])]
    optimizer = acss.AdamW(params, step_size=SAM)
    step(optimizer, handing_over(optimizer, params, [torch.ones(3)], [torch.ones(3)]), measures)
    before = snapshot(optimizer)
    pair = (good, bad) if in_probe else (bad, good)
    step(optimizer, handing_over(optimizer, params, *pair), measures)
    assert_same(snapshot(optimizer), before)
    assert optimizer.stats.skipped == 1


@pytest.mark.parametrize("in_probe", [False, True])
def test_an_overflow_in_either_evaluation_backs_a_scaler_off(in_probe):
    w, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu", 1024.0)
    optimizer = acss.SGD([w], step_size=SAM)

    def closure():
        scaler.scale(w.square().sum()).backward()
        if optimizer.probing == in_probe and (w != 1).any() == in_probe:
            w.grad[1] = math.inf

    acss.measure(optimizer, closure, scaler)
    scaler.step(optimizer)
    scaler.update()
    assert w.tolist() == [1, 1] and scaler.get_scale() == 512


def test_a_zero_gradient_probes_in_place():
    w = torch.ones(2, requires_grad=True)
    acss.SGD([w], 0.5, weight_decay=0.5, step_size=SAM).step(lambda: (0 * w).sum().backward())
    assert w.tolist() == [0.75, 0.75]


@each_interface
def test_the_probe_may_reach_other_parameters(measures):
    """As when a mixture of experts routes differently there."""
    gate, first, second = (torch.ones(1, requires_grad=True) for _ in range(3))
    optimizer = acss.SGD([gate, first, second], lr=0.25, step_size=SAM)
    step(optimizer, lambda: (gate + 2 * (first if gate == 1 else second)).backward(), measures)
    assert [gate.item(), first.item(), second.item()] == [0.75, 1, 0.5]


@each_interface
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_gradients_give_the_dense_result(measures, name):
    ends = []
    for is_sparse in (False, True):
        torch.manual_seed(0)
        table = nn.Embedding(9, 3, sparse=is_sparse).double()
        options = {"momentum": 0.5} if name == "SGD" else {}
        optimizer = getattr(acss, name)(table.parameters(), 0.1, step_size=SAM, **options)
        for rows in torch.randint(9, (4, 3)):
            step(optimizer, lambda: table(rows).pow(4).sum().backward(), measures)  # noqa: B023
        ends.append(table.weight)
    torch.testing.assert_close(*ends)


def test_gradients_that_are_views_of_a_buffer_stay_so_and_can_be_clipped_there():
    model, (x,) = network(dropout=0), batches(1)
    oracle, flat = Oracle("SGD", model.parameters(), SAM, lr=0.1), torch.zeros(74).double()
    oracle.step(*objective(model, partial(loss_of, x=x)), clip=0.01)
    params = list(model.parameters())
    optimizer = acss.SGD(params, 0.1, step_size=SAM)
    for param, part in zip(params, flat.split([p.numel() for p in params]), strict=True):
        param.grad = part.view_as(param)
    acss.measure(optimizer, closure_of(model, x))
    flat *= 0.01 / (flat.norm() + 1e-6)
    optimizer.step()
    oracle.assert_matches(params)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_move_below_the_weights_resolution_still_happens_on_average(dtype):
    w = (1.25 + torch.rand(40_000) / 2).to(dtype)
    optimizer, rises = acss.SGD([w], lr=0.1, step_size=None), []
    w.grad = torch.randn_like(w) / 10
    optimizer.step()  # which leaves every weight somewhere between two of its values
    optimizer.step_size, before = acss.SharpnessAware(0.05), w.clone()

    def closure():
        rises.append((w.double() - before).mean().item())
        w.grad = torch.ones_like(w)

    optimizer.step(closure)
    assert rises[-1] == pytest.approx(0.05 / 200, rel=0.1)


@pytest.mark.parametrize(
    "rules",
    [
        (None, SAM, None),
        (acss.Curvature(1e3), None, acss.Curvature(1e3, probe_every="auto")),
        (acss.Curvature(1e3), SAM, acss.Clipped(0.1)),
    ],
    ids=str,
)
def test_a_run_can_change_its_rule(rules):
    """The state carries over, and so does a closure that never clears the gradients."""
    model, options = network(), CASES["AdamW"][1]
    oracle = Oracle("AdamW", model.parameters(), **options)
    optimizer, reference = acss.AdamW(model.parameters(), **options), copy.deepcopy(model)
    for seed, x in enumerate(batches(6)):
        optimizer.step_size = oracle.step_size = rules[seed // 2]
        oracle.step(*objective(reference, partial(loss_of, x=x), seed))
        torch.manual_seed(seed)
        optimizer.step(closure_of(model, x))
    oracle.assert_matches(model.parameters(), 1e-9)
