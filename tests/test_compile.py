"""Compiled models and losses, and gradient checkpointing."""

import copy
import threading
import warnings
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import acss
from helpers import assert_same, batches, loss_of, network
from stacks import RULES, STEPS, TOLERANCE, optimizer_for, oracle_after

DATA = batches(STEPS)


def compiled_model(model, backend):
    return partial(loss_of, torch.compile(model, backend=backend, fullgraph=True))


def compiled_loss(model, backend):
    return torch.compile(lambda x: loss_of(model, x), backend=backend, fullgraph=True)


def checkpointed(model, backend, use_reentrant=False):
    head, tail = model[:2], partial(checkpoint, model[2:], use_reentrant=use_reentrant)
    return partial(loss_of, lambda x: tail(head(x)))


def checkpointed_reentrant(model, backend):
    return checkpointed(model, backend, use_reentrant=True)


def check(rule, wrap, backend, model):
    oracle, first = oracle_after(rule, model, DATA), copy.deepcopy(model)
    optimizer, loss_at = optimizer_for(rule, model.parameters()), wrap(model, backend)

    def step(seed):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        optimizer.step(lambda: (loss := loss_at(DATA[seed]), loss.backward())[0])

    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        step(0)
        first(DATA[0])
        torch.testing.assert_close(list(model.buffers()), list(first.buffers()))
        with torch.compiler.set_stance("fail_on_recompile"):
            for seed in range(1, STEPS):
                step(seed)
    oracle.assert_matches(model.parameters(), TOLERANCE)
    assert_same(model[1].num_batches_tracked.item(), STEPS)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "wrap", [compiled_model, compiled_loss, checkpointed, checkpointed_reentrant]
)
def test_right_and_quiet(wrap, rule):
    check(rule, wrap, "aot_eager", network())


def test_inductor():
    """Without dropout, for which Inductor draws other numbers than the oracle."""
    check("Curvature", compiled_loss, "inductor", network(dropout=0))


def test_a_foreign_module_inside_a_compiled_function():
    model, critic = network(dropout=0), torch.nn.BatchNorm1d(2).double()
    optimizer = optimizer_for("Curvature", model.parameters())
    loss_at = torch.compile(lambda x: critic(model(x)).sin().mean(), backend="aot_eager")
    for x in DATA:
        optimizer.step(lambda x=x: loss_at(x).backward())
    assert critic.num_batches_tracked == STEPS


def test_a_compiled_training_step():
    oracle = oracle_after("Curvature", model := network(dropout=0), DATA)
    optimizer = optimizer_for("Curvature", model.parameters())

    @torch.compile(backend="aot_eager")
    def train(x):
        optimizer.step(lambda: loss_of(model, x).backward())

    for x in DATA:
        train(x)
    oracle.assert_matches(model.parameters(), TOLERANCE)
    assert model[1].num_batches_tracked == STEPS


def test_rehearsals_that_overlap_in_two_threads_leave_compilation_on():
    """The first to begin is the first to end, so neither may put back what it found."""
    torch.compiler.reset()
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    second_has_begun, first_has_ended = threading.Event(), threading.Event()
    filters, eager_in_second = list(warnings.filters), []

    def step(during_rehearsal):
        param, pending = torch.ones(2, requires_grad=True), [during_rehearsal]

        def closure():
            while pending:
                pending.pop()()
            param.square().sum().backward()

        acss.SGD([param], lr=0.1).step(closure)

    def outlast_the_first():
        second_has_begun.set()
        assert first_has_ended.wait(60)
        eager_in_second.append(not is_compiled(torch.zeros(())))

    second = threading.Thread(target=step, args=(outlast_the_first,))
    step(lambda: (second.start(), second_has_begun.wait(60)))
    first_has_ended.set()
    second.join()
    assert eager_in_second == [True] and warnings.filters == filters
    assert is_compiled(torch.zeros(()))
