"""The probe sees the same function as the first evaluation, and leaves no trace."""

import copy
import gc
import itertools
import math
import random
import signal
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import acss
from acss_kernels.plan import Binding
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
from oracle import Oracle

UNCAPPED = acss.Curvature(r_max=1e6)
X = batches(1)[0]


def test_measure_leaves_what_one_evaluation_leaves():
    model, critic = network(), nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)).double()
    everything = nn.ModuleList(copy.deepcopy([model, critic]))

    def evaluate(model, critic):
        noise = random.random() + np.random.randn()
        loss = (critic(model.forward(X)) - noise).square().mean()
        loss.backward()
        return loss

    def outcome(run, *modules):
        torch.manual_seed(3), random.seed(3), np.random.seed(3)
        losses = [run()]
        tensors = [
            t
            for m in modules
            for t in (*m.state_dict().values(), *(p.grad for p in m.parameters()))
        ]
        return losses, tensors, torch.rand(1), random.random(), np.random.randn()

    optimizer = acss.SGD(list(model.parameters())[1:], lr=0.1)
    measured = outcome(
        lambda: acss.measure(optimizer, lambda: evaluate(model, critic)), model, critic
    )
    assert_same(measured, outcome(lambda: evaluate(*everything), *everything))


def test_every_global_generator_is_replayed():
    param, draws = torch.ones(2, requires_grad=True), []
    optimizer = acss.SGD([param])

    def closure():
        draws.append((torch.rand(1).item(), random.random(), np.random.randn()))
        param.sum().backward()

    for _ in range(4):
        optimizer.step(closure)
    firsts = [draw for draw, _ in itertools.groupby(draws)]
    assert len(draws) >= 2 * len(firsts) and len(firsts) == 4
    assert all(len(set(column)) == 4 for column in zip(*draws, strict=True))


def test_buffers_that_feed_the_forward_pass_are_rewound():
    model = nn.utils.spectral_norm(nn.Linear(5, 2)).double()
    start = copy.deepcopy(model.state_dict())

    def loss(model):
        model.weight_u.copy_(start["weight_u"])
        return loss_of(model, X)

    oracle = Oracle("SGD", model.parameters(), UNCAPPED)
    oracle.step(*objective(model, loss))
    acss.SGD(model.parameters(), step_size=UNCAPPED).step(closure_of(model, X))
    oracle.assert_matches(model.parameters())


@pytest.mark.parametrize("how", ["same tensor", "same storage", "zeroed in place"])
def test_gradients_that_the_closure_overwrites(how):
    param, buffer = torch.ones(3, dtype=torch.float64), torch.zeros(3, dtype=torch.float64)
    optimizer, oracle = acss.SGD([param], step_size=UNCAPPED), Oracle("SGD", [param], UNCAPPED)

    def closure():
        if how == "zeroed in place":
            optimizer.zero_grad(set_to_none=False)
        buffer.data.copy_(param**3)
        param.grad = buffer.data if how == "same storage" else buffer

    for _ in range(3):
        optimizer.step(closure)
        oracle.step(lambda weights: [weights[0] ** 3])
    oracle.assert_matches([param])


def test_old_gradients_are_dropped_and_new_ones_refused():
    model = network(dropout=0)
    closure = closure_of(model, X)
    closure()
    optimizer, oracle = (
        acss.Adam(model.parameters()),
        Oracle("Adam", model.parameters(), acss.Curvature()),
    )
    for clear in (None, None, model.zero_grad, optimizer.zero_grad):
        optimizer.step(closure)
        oracle.step(*objective(model, lambda model: loss_of(model, X)))
        if clear:
            clear(set_to_none=False)
    closure()
    with pytest.raises(RuntimeError, match="outside the closure"):
        optimizer.step(closure)
    with pytest.raises(RuntimeError, match=r"acss\.measure"):
        optimizer.step()
    optimizer.zero_grad()
    acss.measure(optimizer, closure)
    model.zero_grad()
    closure()
    with pytest.raises(RuntimeError, match="has not measured"):
        optimizer.step()
    oracle.assert_matches(model.parameters())


def test_rules_that_never_probe_accumulate_as_pytorch_does():
    param = torch.ones(1, requires_grad=True)
    optimizer = acss.SGD([param], lr=0.25, step_size=acss.Clipped(100.0))
    param.sum().backward()
    optimizer.step(lambda: param.sum().backward())
    assert param.item() == 0.5


def test_edge_ratios(target):
    param, one = torch.ones(1, device=target.device), torch.ones(1, device=target.device)
    optimizer = acss.SGD([param], lr=0.0, step_size=acss.Curvature(4, 5), backend=target.backend)
    optimizer.step(handing_over(optimizer, [param], [one], [-one]))
    assert (param.item(), optimizer.stats.ratio) == (1, 4)
    optimizer.param_groups[0]["lr"] = 0.125
    optimizer.step(handing_over(optimizer, [param], [one], [-one]))  # the probe stayed due
    assert (param.item(), optimizer.stats.ratio) == (1 - 0.125 / 2, 0.5)
    optimizer.step(handing_over(optimizer, [param], [0 * one]))
    assert (param.item(), optimizer.stats.skipped) == (1 - 0.125 / 2, 0)


@pytest.mark.parametrize(("where", "cause"), [(0, "the gradient is not"), (1, "the probe's point")])
def test_a_run_of_skips_is_told_why(where, cause):
    param, pair = torch.ones(1), [[torch.ones(1)], [torch.ones(1)]]
    pair[where][0][0] = math.inf
    optimizer = acss.SGD([param], step_size=acss.Curvature(probe_every=3))
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for _ in range(25):
            optimizer.step(handing_over(optimizer, [param], *pair))
    assert len(caught) == 1 and optimizer.stats.skipped == 25


def test_ctrl_c_right_after_the_probes_kernel(monkeypatch, request):
    # A shell makes its background jobs ignore the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    model, run = network(), Binding.run
    optimizer = acss.Adam(model.parameters(), lr=0.1)
    before = snapshot(optimizer)

    def run_and_interrupt(binding, launch):
        sums = run(binding, launch)
        if launch.decides:
            signal.raise_signal(signal.SIGINT)
        return sums

    monkeypatch.setattr(Binding, "run", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure_of(model, X))
    assert_same(snapshot(optimizer), before)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and not optimizer.probing


def test_an_enclosing_autocast_does_not_hide_the_probe():
    model = nn.Linear(5, 2)
    optimizer = acss.SGD(model.parameters(), lr=0.2)
    with torch.autocast("cpu"):
        first = optimizer.step(closure_of(model, X.float()))
        assert loss_of(model, X.float()) != first
    assert optimizer.stats.ratio < 10


def test_two_threads_step_at_once():
    def train(model):
        optimizer = acss.AdamW(model.parameters(), step_size=UNCAPPED)
        for _ in range(60):
            optimizer.step(closure_of(model, X))

    alone = network(dropout=0)
    models = [copy.deepcopy(alone) for _ in range(2)]
    threads = [threading.Thread(target=train, args=(model,)) for model in models]
    for thread in threads:
        thread.start()
    train(alone)
    for thread, model in zip(threads, models, strict=True):
        thread.join()
        assert_same(model.state_dict(), alone.state_dict())


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_steps_beside_forked_data_workers(request):
    request.addfinalizer(lambda threads=torch.get_num_threads(): torch.set_num_threads(threads))
    torch.set_num_threads(2)
    param = torch.zeros(200_000)
    optimizer = acss.SGD([param], lr=1, step_size=acss.Curvature(1, normalize=False))
    loader = torch.utils.data.DataLoader([1.0, 2.0], num_workers=2, multiprocessing_context="fork")
    for value in (value for _ in range(2) for value in loader):
        optimizer.step(handing_over(optimizer, [param], [torch.full_like(param, value.item())]))
    assert (param == -6).all()


def test_memory_is_flat_and_steps_allocate_nothing_large():
    param = torch.ones(4096)
    optimizer = acss.AdamW([param])
    closure = handing_over(optimizer, [param], [torch.ones(4096)], [torch.zeros(4096)])
    tracemalloc.start()
    sizes = []
    for steps in (100, 3000):
        for _ in range(steps):
            optimizer.step(closure)
        gc.collect()
        sys._clear_internal_caches()  # one keeps up to 4,096 of the names that torch has looked up
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 6000
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step(closure)
    # The largest is the random generator's state.
    assert max(event.self_cpu_memory_usage for event in profile.events()) < param.nbytes / 2
