"""Modules whose forward pass changes something, and an oracle for a step on any of them."""

import copy
import math
import random
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import acss

WIDTH = 4
UNCAPPED, LR = acss.Curvature(r_max=1e12, normalize=False), 1e-2


class GrowingCache(nn.Module):
    """As rotary embeddings keep one: a buffer that is replaced, and its length in an attribute."""

    def __init__(self):
        super().__init__()
        self.build(1)

    def build(self, length):
        self.length = length
        table = torch.arange(length * WIDTH, dtype=torch.float64).view(length, WIDTH).cos()
        self.register_buffer("table", table, persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.build(len(x))
        return x * self.table[: len(x)]


class Codebook(nn.Module):
    def __init__(self, rebinds=False):
        super().__init__()
        self.rebinds = rebinds
        self.register_buffer("codes", torch.randn(3, WIDTH))

    def forward(self, x):
        weights = (x @ self.codes.clone().T).softmax(1)
        y = x + weights @ self.codes.clone()
        target = weights.detach().T @ x.detach()
        if self.rebinds:
            self.codes.data = self.codes.lerp(target, 0.1)
        else:
            self.codes.lerp_(target, 0.1)
        return y


class Experts(nn.Module):
    """Counts its routing in a buffer, a dict and an array, and steers it by the buffer."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.register_buffer("load", torch.zeros(2))
        self.tally, self.histogram = {"rows": 0}, np.zeros(2)

    def forward(self, x):
        gates = (x[:, :2] - self.load).softmax(1)
        self.load.add_(gates.detach().mean(0), alpha=0.1)
        self.tally["rows"] += len(x)
        self.histogram += 1
        return sum(gates[:, i, None] * expert(x) for i, expert in enumerate(self.experts))


class Teacher(nn.Module):
    """Keeps a moving average of its student, on every `period`-th call."""

    def __init__(self, period=1, frozen=True):
        super().__init__()
        self.student, self.period, self.calls = nn.Linear(WIDTH, WIDTH), period, 0
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(not frozen)

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            if self.calls % self.period == 0:
                for own, other in zip(
                    self.teacher.parameters(), self.student.parameters(), strict=True
                ):
                    own.lerp_(other, 0.2)
            target = self.teacher(x)
        return self.student(x) - target


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.rng = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def forward(self, x):
        noise = torch.rand(x.shape, generator=self.generator, dtype=x.dtype)
        return x * (noise + self.rng.random() + random.random() + np.random.rand())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.history, self.meter = 0.0, [], SimpleNamespace(total=0.0)

    def forward(self, x):
        y = (x + self.hidden + sum(self.history)).tanh()
        self.hidden = y.detach().mean(0)
        self.history.append(y.detach().mean() / 10)
        self.meter.total += y.detach().sum()
        return y


class Queue(nn.Module):
    """It starts to fill on its third call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(8, WIDTH))
        self.calls = 0

    def forward(self, x):
        y, self.calls = x - self.keys.mean(0), self.calls + 1
        if self.calls >= 3:
            self.keys[self.calls % 8] = y.detach()[0]
        return y


PARTS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "dropout": lambda: nn.Dropout(0.3),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "frozen batch norm": lambda: nn.BatchNorm1d(WIDTH).eval(),
    "instance norm": lambda: nn.Sequential(
        nn.Unflatten(1, (1, WIDTH)), nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten()
    ),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "cache": GrowingCache,
    "codebook": Codebook,
    "rebinding codebook": lambda: Codebook(rebinds=True),
    "experts": Experts,
    "teacher": Teacher,
    "slow teacher": lambda: Teacher(period=3, frozen=False),
    "noise": Noise,
    "recurrent": Recurrent,
    "queue": Queue,
}

# What a closure can do to things outside any module.
LOOSE_EFFECTS = {
    "item": lambda w, y: w.bank.__setitem__(0, w.bank[0] + y.detach()[0]),
    "operator": lambda w, y: w.bank.__iadd__(y.detach().mean()),
    "out": lambda w, y: torch.add(w.bank, y.detach().mean(), out=w.bank),
    "data": lambda w, y: setattr(w.bank, "data", w.bank + y.detach().mean()),
    "view of data": lambda w, y: w.bank.data[1:].add_(y.detach().mean()),
    "foreach": lambda w, y: torch._foreach_add_([w.bank], 0.5),
    "op": lambda w, y: torch.ops.aten.add_(w.bank, y.detach().mean()),
    "inplace=": lambda w, y: nn.functional.dropout(w.bank, 0.3, inplace=True),
    "init": lambda w, y: nn.init.normal_(w.bank),
    "max_norm": lambda w, y: nn.functional.embedding(
        torch.tensor([0]), w.bank, max_norm=y.std().item()
    ),
    "resize": lambda w, y: w.bank.resize_(len(w.bank) + 1, WIDTH)[-1].copy_(y.detach()[0]),
    "generator": lambda w, y: y.add_(torch.rand((), generator=w.generator)),
    "python": lambda w, y: y.mul_(random.random()),
    "numpy": lambda w, y: y.mul_(np.random.rand()),
    "loose leaf": lambda w, y: y.mul_(w.leaf.exp()),
}


def random_states():
    return torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()


def set_random_states(states):
    (
        torch.set_rng_state(torch.from_numpy(states[0])),
        random.setstate(states[1]),
        np.random.set_state(states[2]),
    )


def oracle_step(world, trained, evaluate, lr):
    """One step of SGD with an uncapped ratio, whose probe runs on a deep copy. Returns the ratio.

    `trained(world)` lists the optimizer's parameters, and `evaluate(world)` runs both passes.
    """
    for param in trained(world):
        param.grad = None
    twin, before = copy.deepcopy(world), random_states()
    evaluate(world)
    after = random_states()
    pairs = [
        (p, q) for p, q in zip(trained(world), trained(twin), strict=True) if p.grad is not None
    ]
    for param, other in pairs:
        other.data = param.detach() - lr * param.grad
    set_random_states(before)
    evaluate(twin)
    set_random_states(after)
    a = sum(p.grad.square().sum().item() for p, _ in pairs)
    b = sum((p.grad - q.grad).square().sum().item() for p, q in pairs)
    for param, _ in pairs:
        param.data -= lr * math.sqrt(a / b) * param.grad
    return math.sqrt(a / b)


def contents(value):
    """Everything in a model that a step could change, in a form that can be compared."""
    if isinstance(value, torch.Tensor):
        return [value.detach(), value.grad if value.is_leaf else None]
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state["state"]["state"] % 2**32
    if isinstance(value, nn.Module | SimpleNamespace):
        return contents(vars(value))
    if isinstance(value, dict):
        # torch.compile marks a module that it wraps, and so does Lightning once it is imported.
        marks = "_is_torch_compile", "_compile_kwargs"
        ours = (key for key in value if "hook" not in str(key) and key not in marks)
        return {key: contents(value[key]) for key in ours}
    if isinstance(value, list | tuple):
        return [contents(each) for each in value]
    return value if isinstance(value, int | float | np.ndarray) else None


@cache
def _batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(5 + step % 4, WIDTH, generator=generator, dtype=torch.float64)


def batch(step):
    """Drawn once: a new generator in each closure would make every compiled step a rehearsal."""
    return _batch(step).clone()


def world_with(**others):
    """`net` is trained. The rest belongs to no optimizer, and is not reachable from it."""
    world = SimpleNamespace(net=nn.Linear(WIDTH, WIDTH).double(), **others)
    for value in others.values():
        if isinstance(value, nn.Module):
            value.double()
    return world


def forward(world, x):
    return world.part(world.net(x))


def descend(output):
    (loss := (output - 1).square().mean() + output.pow(4).mean() / 10).backward()
    return loss


# If another thread runs, a probe cannot tell who drew from Python's generator, and so takes other
# numbers than the oracle. After torch.compile, tqdm has a thread that wakes every ten seconds.
@mock.patch("threading.active_count", lambda: 1)
def assert_steps_match(world, evaluate, steps=6, between=None, wrap=None, restore=lambda w: ()):
    """`wrap(world)` gives a function to use in place of `evaluate`, such as a compiled one."""

    def trained(world):
        return list(world.net.parameters())

    twin = copy.deepcopy(world)
    optimizer = acss.SGD(trained(world), LR, step_size=UNCAPPED, restore=restore(world))
    ours = wrap(world) if wrap else partial(evaluate, world)
    for step in range(steps):
        for each in (world, twin) if between else ():
            between(each, step)
        before = random_states()
        ratio = oracle_step(twin, trained, partial(evaluate, step=step), LR)
        after = random_states()
        set_random_states(before)
        optimizer.step(partial(ours, step=step))
        assert optimizer.stats.ratio.item() == pytest.approx(ratio, rel=1e-8), step
        torch.testing.assert_close(contents(world), contents(twin), rtol=1e-8, atol=1e-10)
        # Or rounding errors would grow from step to step.
        for param, right in zip(trained(world), trained(twin), strict=True):
            right.data.copy_(param)
        np.testing.assert_equal(random_states(), after)


def aot_compile(function):
    return torch.compile(function, backend="aot_eager")


def assert_unrehearsed_steps_match(world, build, between, device="cpu"):
    """Steps 2 to 8 are due no rehearsal. `build(world, compile)` gives a function that runs both
    passes on a batch, and the oracle's `compile` does nothing."""
    x = batch(0).to(device)

    def evaluate(world, step):
        return build(world, lambda function: function)(x)

    def wrap(world):
        torch.compiler.reset()
        run = build(world, aot_compile)
        return lambda step: run(x)

    assert_steps_match(world, evaluate, 8, between, wrap)
