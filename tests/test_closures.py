"""Closures that a probe must refuse, and those that it must accept as torch.optim does."""

import contextlib
import copy
import gc
import itertools
import queue
import random
import signal
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import acss
from acss.optimizer import recorder_of
from helpers import assert_same, batches, closure_of, loss_of, network, objective, snapshot
from oracle import Oracle

UNCAPPED = acss.Curvature(r_max=1e9, normalize=False)
DATA = batches(12)
X = DATA[0]
pytestmark = pytest.mark.usefixtures("either_process")


def next_batch(model):
    loader = itertools.cycle(DATA)
    return lambda: closure_of(model, next(loader).to(model[0].weight))()


def spent_generator(model):
    parts = (x.to(model[0].weight) for x in DATA[:2])
    return lambda: sum(closure_of(model, x)() for x in parts)


def hidden_state_in_a_variable(model):
    hidden = 0.0

    def closure():
        nonlocal hidden
        output = model(X.to(model[0].weight)) + hidden
        hidden = output.detach()
        output.square().mean().backward()

    return closure


def numpy_generator(model):
    rng = np.random.default_rng(0)
    return lambda: closure_of(model, DATA[rng.integers(len(DATA))].to(model[0].weight))()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", [acss.Curvature(), acss.StronglyAdapted()], ids=repr)
@pytest.mark.parametrize(
    "make", [next_batch, spent_generator, hidden_state_in_a_variable, numpy_generator]
)
def test_a_closure_that_does_not_repeat_is_refused(make, rule, dtype):
    model = network().to(dtype)
    optimizer = acss.SGD(model.parameters(), step_size=rule)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"(?s)does not repeat.*next batch.*restore="):
        optimizer.step(make(model))
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(("late", "noticed_by"), [(spent_generator, 3), (next_batch, 8)])
def test_a_closure_that_stops_repeating_is_refused(late, noticed_by):
    model = network()
    optimizer, step = acss.AdamW(model.parameters()), 0
    with pytest.raises(RuntimeError, match="does not repeat"):
        for step in range(20):
            closure = late(model) if step >= 3 else closure_of(model, X)
            optimizer.step(lambda closure=closure: closure())
    assert step == noticed_by


def test_a_closure_without_a_backward_pass():
    model = network()
    optimizer = acss.AdamW(model.parameters())
    with pytest.raises(RuntimeError, match="no backward pass"):
        optimizer.step(lambda: loss_of(model, X))
    optimizer.step(closure_of(model, X))
    before = snapshot(optimizer)
    optimizer.step(lambda: loss_of(model, X))  # now it may be a batch that is skipped
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("at_minimum", [False, True])
def test_nondeterministic_sums_are_not_refused(dtype, at_minimum):
    x, y, rng = torch.randn(256, 5).double(), torch.randn(256, 1).double(), random.SystemRandom()
    w = (torch.linalg.lstsq(x, y).solution if at_minimum else torch.ones(5, 1)).to(dtype)
    x, y, w = x.to(dtype), y.to(dtype), w.requires_grad_()
    optimizer = acss.SGD([w], lr=0.3, step_size=acss.Curvature(1.0, normalize=False))

    def closure():
        for rows in torch.tensor(rng.sample(range(256), 256)).chunk(4):
            ((x[rows] @ w - y[rows]).square().sum() / 256).backward()

    for _ in range(45):
        optimizer.step(closure)
    torch.testing.assert_close(
        w.double(), torch.linalg.lstsq(x.double(), y.double()).solution, atol=0.02, rtol=0
    )


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_textbook_gan(set_to_none):
    def train(make):
        torch.manual_seed(0)
        generator, critic = nn.Linear(5, 5).double(), network(dropout=0)
        of_generator, of_critic = make(generator.parameters()), make(critic.parameters())

        def critic_closure(x):
            critic.zero_grad(set_to_none)
            for sign, rows in ((1, x), (-1, generator(x).detach())):
                (sign * critic(rows).sigmoid().mean()).backward()

        def generator_closure(x):
            of_generator.zero_grad(set_to_none)
            critic(generator(x)).sigmoid().mean().backward()

        for x in DATA[:4]:
            of_critic.step(partial(critic_closure, x))
            of_generator.step(partial(generator_closure, x))
        return generator.state_dict(), critic.state_dict(), [p.grad for p in critic.parameters()]

    at_its_cap = partial(acss.Adam, step_size=acss.Curvature(1.0, normalize=False))
    torch.testing.assert_close(train(at_its_cap), train(torch.optim.Adam))


@pytest.mark.parametrize("clears", [False, True])
def test_several_optimizers_measure_one_closure(clears):
    model = network(dropout=0)
    twin, params = copy.deepcopy(model), list(model.parameters())
    optimizers = [acss.SGD(part, 0.1, step_size=UNCAPPED) for part in (params[:2], params[2:])]

    def closure():
        for optimizer in optimizers if clears else ():
            optimizer.zero_grad()
        closure_of(model, X)()

    for optimizer in optimizers:
        optimizer.zero_grad()
        acss.measure(optimizer, closure)
    for optimizer in optimizers:
        optimizer.step()
    for part in (slice(2), slice(2, None)):
        alone = copy.deepcopy(twin)
        acss.SGD(list(alone.parameters())[part], 0.1, step_size=UNCAPPED).step(closure_of(alone, X))
        assert_same(params[part], list(alone.parameters())[part])


def steps_beside_the_oracle(model, closure, steps=4, between=lambda step: None):
    optimizer = acss.SGD(model.parameters(), 1e-3, step_size=UNCAPPED)
    oracle = Oracle("SGD", model.parameters(), UNCAPPED, lr=1e-3)
    for step, x in enumerate(DATA[:steps]):
        between(step)
        oracle.step(*objective(model, partial(loss_of, x=x)))
        optimizer.step(partial(closure, x, step))
    oracle.assert_matches(model.parameters(), 1e-8)


def test_gradients_that_are_views_of_the_users_buffer():
    model = network(dropout=0)
    sizes = [param.numel() for param in model.parameters()]
    flat = torch.zeros(sum(sizes), dtype=torch.float64)
    for param, part in zip(model.parameters(), flat.split(sizes), strict=True):
        param.grad = part.view_as(param)

    def closure(x, step):
        flat.zero_()
        (2 * loss_of(model, x)).backward()
        flat.div_(2)

    steps_beside_the_oracle(model, closure)
    assert_same(flat, torch.cat([param.grad.flatten() for param in model.parameters()]))


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("memory", ["numpy", "tensor", "two tensors"])
def test_gradients_in_reused_memory(memory, start):
    model, turn = network(dropout=0), itertools.count()
    params = list(model.parameters())
    buffers = [[torch.zeros_like(param) for param in params] for _ in range(2)]

    def closure(x, step):
        grads, own = torch.autograd.grad(loss_of(model, x), params), buffers[0]
        if memory == "two tensors":
            own = buffers[next(turn) % 2]
        for param, grad, buffer in zip(params, grads, own, strict=True):
            if step >= start and memory == "numpy":
                np.copyto(buffer.numpy(), grad.numpy())
                grad = torch.from_numpy(buffer.numpy())
            elif step >= start:
                grad = buffer.copy_(grad)
            param.grad = grad

    steps_beside_the_oracle(model, closure, 5)


@pytest.mark.parametrize("swaps", [False, True])
def test_a_model_that_is_converted_between_steps(swaps, request):
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    model = nn.ModuleList([network(dropout=0).float(), nn.Linear(2, 2)])
    optimizer = acss.AdamW(model[0].parameters())

    def closure():
        model[1](model[0](X.to(model[1].weight))).square().mean().backward()

    optimizer.step(closure)
    model.double()
    optimizer.step(closure)
    assert [state["exp_avg"].dtype for state in optimizer.state.values()] == [torch.float64] * 5


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("by", ["optimizer", "model"])
def test_a_measured_gradient_that_is_thrown_away(by, set_to_none):
    model = network()
    optimizer = acss.AdamW(model.parameters())
    before = snapshot(optimizer)
    acss.measure(optimizer, closure_of(model, X))
    (optimizer if by == "optimizer" else model).zero_grad(set_to_none)
    with pytest.raises(RuntimeError, match="cleared before step"):
        optimizer.step()
    acss.measure(optimizer, closure_of(model, X))
    with pytest.raises(RuntimeError, match="loop inside it"):
        acss.measure(optimizer, closure_of(model, X))
    assert_same(snapshot(optimizer), before)


def test_hogwild_is_refused():
    model = network().share_memory()
    optimizer = acss.SGD(model.parameters())
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="Hogwild"):
        optimizer.step(closure_of(model, X))
    assert_same(snapshot(optimizer), before)


def test_a_step_below_eps_is_told_why():
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2)).double()
    optimizer = acss.AdamW(model.parameters())
    with pytest.warns(RuntimeWarning, match="below the optimizer's eps.*Lower lr") as caught:
        for _ in range(30):
            optimizer.step(lambda: (model(1e4 * X) - 1e4).square().sum().backward())
    assert len(caught) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_handler_sees_whole_weights(number, request):
    model, seen = network(), []
    start = model[0].weight.detach().clone()
    optimizer = acss.SGD(model.parameters(), lr=0.1)
    previous = signal.signal(number, lambda *_: seen.append(copy.deepcopy(model.state_dict())))
    request.addfinalizer(lambda: signal.signal(number, previous))

    def closure():
        closure_of(model, X)()
        if not torch.equal(model[0].weight, start):
            signal.raise_signal(number)

    optimizer.step(closure)
    assert_same(seen, [model.state_dict()])


DRAWS = {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(()).item()}


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("library", DRAWS)
def test_another_threads_draws_are_never_repeated(library, dropout):
    """The thread draws in the middle of every evaluation."""
    model, drawn, requests = network(dropout), [], queue.Queue()
    optimizer = acss.SGD(model.parameters(), lr=1e-5, step_size=UNCAPPED)

    def serve():
        while requests.get():
            drawn.append(DRAWS[library]())
            requests.task_done()

    def closure():
        hidden = model[:4](X)
        requests.put(True), requests.join()
        model[3:](hidden).square().mean().backward()

    (thread := threading.Thread(target=serve)).start()
    try:
        for _ in range(5):
            optimizer.step(closure)
            assert optimizer.stats.ratio > 1000  # other masks would give about 1
    finally:
        requests.put(False), thread.join()
    assert len(set(drawn)) == len(drawn) >= 10


@contextlib.contextmanager
def busy_thread():
    """It draws nothing, like a progress bar's or a logger's."""
    stop = threading.Event()
    (thread := threading.Thread(target=lambda: any(iter(lambda: stop.wait(0.0005), None)))).start()
    try:
        yield
    finally:
        stop.set(), thread.join()


def test_the_closures_draws_are_replayed_beside_a_busy_thread():
    model = network()
    optimizer = acss.SGD(model.parameters(), lr=1e-5, step_size=UNCAPPED)

    def closure():
        time.sleep(0.003)
        (random.random() * np.random.rand() * loss_of(model, X)).backward()

    with busy_thread():
        for _ in range(4):
            optimizer.step(closure)
            assert optimizer.stats.ratio > 1000


@pytest.mark.usefixtures("either_process")
@pytest.mark.parametrize("in_framework", [False, True])
def test_checkpointing_beside_a_busy_thread_draws_what_one_evaluation_draws(in_framework):
    model = network()
    optimizer = acss.SGD(model.parameters(), lr=0.01)

    def closure():
        for part in X.chunk(2):
            hidden = checkpoint(model, part, use_reentrant=False)
            nn.functional.dropout(hidden).square().mean().backward()
            time.sleep(0.003)

    start = torch.get_rng_state()
    with busy_thread():
        if in_framework:  # whose pass can be rehearsed only after it has run
            recorder_of(optimizer).record(closure, lambda: closure, model)
            recorder_of(optimizer).measure(None, accepts_new_tensors=False)
        optimizer.step(None if in_framework else closure)
    after_step = torch.get_rng_state()
    torch.set_rng_state(start)
    closure()
    assert torch.equal(after_step, torch.get_rng_state())


def test_nothing_is_kept_alive_for_long():
    model = network()
    optimizer, gone = acss.SGD(model.parameters()), []
    for _ in range(10):
        critic = nn.BatchNorm1d(2).double()
        gone += [weakref.ref(critic), weakref.ref(critic.running_mean.untyped_storage())]
        optimizer.step(lambda critic=critic: critic(model(X)).sin().mean().backward())
    gc.collect()
    assert not any(reference() for reference in gone[:-4])
