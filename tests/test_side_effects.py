"""After a step everything is as after one evaluation, and g′ came from the same function as g."""

import copy
import inspect
import textwrap
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, stack_module_state, vmap

import acss
from stateful import (
    LOOSE_EFFECTS,
    LR,
    PARTS,
    UNCAPPED,
    WIDTH,
    assert_steps_match,
    batch,
    descend,
    forward,
    oracle_step,
    world_with,
)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(list(PARTS)), max_size=3),
    st.lists(st.sampled_from(list(PARTS)), max_size=3),
    st.integers(0, 4),
    st.booleans(),
)
def test_any_model_of_stateful_parts(own, foreign, joins_at, by_method):
    torch.manual_seed(0)
    world = world_with(critic=nn.Sequential(*(PARTS[name]() for name in foreign)))
    world.net = nn.Sequential(world.net, *(PARTS[name]() for name in own)).double()

    def evaluate(world, step):
        y = world.net.forward(batch(step)) if by_method else world.net(batch(step))
        return descend(world.critic(y) if step >= joins_at else y)

    assert_steps_match(world, evaluate)


@pytest.mark.parametrize("part", PARTS)
def test_each_part_in_a_module_that_joins_late(part, either_process):
    def evaluate(world, step):
        y = world.net(batch(step))
        return descend(world.part(y) if step >= 2 else y)

    assert_steps_match(world_with(part=PARTS[part]()), evaluate, steps=12)


@pytest.mark.parametrize("wrap", [lambda log: (log,), lambda log: frozendict(log=log)])
def test_a_list_inside_an_immutable_attribute(wrap):
    model, log = nn.Linear(WIDTH, 1).double(), []
    model.logs = wrap(log)
    model.register_forward_hook(lambda *_: log.append(len(log)))
    optimizer = acss.SGD(model.parameters(), LR)
    for step in range(4):
        optimizer.step(lambda step=step: descend(model(batch(step))))
    assert log == [0, 1, 2, 3]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(WIDTH), 0

    def forward(self, x):
        self.calls += 1
        return self.norm(x) * self.calls


class ScriptedCounting(torch.jit.ScriptModule):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.calls = norm, torch.jit.Attribute(0, int)
        self.define(textwrap.dedent(inspect.getsource(Counting.forward)))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("joins_at", [0, 2])
def test_torchscript(joins_at, either_process):
    world = world_with(part=Counting())
    twin, part = copy.deepcopy(world), copy.deepcopy(world.part)
    world.part = ScriptedCounting(part.norm)
    optimizer = acss.SGD(world.net.parameters(), LR, step_size=UNCAPPED)

    def evaluate(world, step):
        return descend(forward(world, batch(step)) if step >= joins_at else world.net(batch(step)))

    for step in range(5):
        optimizer.step(partial(evaluate, world, step))
        oracle_step(twin, lambda w: list(w.net.parameters()), partial(evaluate, step=step), LR)
    for name in ("net", "part"):
        torch.testing.assert_close(*(getattr(w, name).state_dict() for w in (world, twin)))


def test_functional_call_with_outside_buffers(either_process):
    part = nn.BatchNorm1d(WIDTH).double()
    world = world_with(part=part, buffers={k: v.clone() for k, v in part.named_buffers()})

    def evaluate(world, step):
        return descend(functional_call(world.part, world.buffers, world.net(batch(step))))

    assert_steps_match(world, evaluate)
    assert world.buffers["num_batches_tracked"] == 6 and part.num_batches_tracked == 0


def test_an_ensemble_under_vmap(either_process):
    members = [nn.BatchNorm1d(WIDTH).double() for _ in range(3)]
    params, buffers = stack_module_state(members)
    base = copy.deepcopy(members[0]).to("meta")

    def evaluate(world, step):
        x = world.net(batch(step))
        return descend(
            vmap(lambda p, b: functional_call(base, (p, b), x))(world.params, world.buffers)
        )

    assert_steps_match(world_with(params=params, buffers=buffers), evaluate)


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("effect", LOOSE_EFFECTS)
def test_state_outside_any_module(effect, start, either_process):
    world = world_with(bank=torch.randn(2, WIDTH).double(), generator=torch.Generator())
    world.leaf = torch.zeros((), dtype=torch.float64, requires_grad=True)

    def evaluate(world, step):
        y = world.net(batch(step)) + world.bank.mean(0)
        if step >= start:
            LOOSE_EFFECTS[effect](world, y)
        return descend(y)

    assert_steps_match(world, evaluate)


def test_a_batch_that_is_edited_in_place_and_gets_a_gradient(either_process):
    def between(world, step):
        world.x, world.noise = batch(step), torch.zeros(WIDTH, dtype=torch.float64).requires_grad_()

    def evaluate(world, step):
        return descend(world.net(world.x.div_(2) + world.noise))

    assert_steps_match(world_with(), evaluate, between=between)


def test_what_a_backward_hook_writes(either_process):
    def evaluate(world, step):
        y = world.net(batch(step))
        y.register_hook(lambda grad: world.norms.add_(grad.norm()).sign() * grad)
        return descend(y)

    assert_steps_match(world_with(norms=torch.zeros((), dtype=torch.float64)), evaluate)


@pytest.mark.parametrize("library", [torch.optim, acss])
def test_another_optimizer_that_steps_inside_the_closure(library, either_process):
    world = world_with(part=nn.Linear(WIDTH, WIDTH))
    plain = {"step_size": None} if library is acss else {}
    world.inner = library.Adam(world.part.parameters(), 0.1, **plain)

    def evaluate(world, step):
        world.inner.zero_grad()
        loss = descend(forward(world, batch(step)))
        world.inner.step()
        return loss

    assert_steps_match(world, evaluate)


def test_weights_that_the_closure_clamps(either_process):
    def evaluate(world, step):
        world.net.weight.data.clamp_(-0.3, 0.3)
        return descend(world.net(batch(step)))

    assert_steps_match(world_with(), evaluate)


def test_a_lazy_module_with_dropout(either_process):
    model = nn.Sequential(nn.LazyLinear(WIDTH, dtype=torch.float64), nn.Dropout(), nn.Tanh())
    optimizer = acss.SGD(model.parameters(), 1e-4, step_size=UNCAPPED)
    for step in range(3):
        optimizer.step(lambda step=step: descend(model(batch(step))))
        assert optimizer.stats.ratio > 300  # other masks would give about 1
    assert model[0].in_features == WIDTH


def test_a_quantization_observer(either_process):
    from torch.ao.quantization import MovingAveragePerChannelMinMaxObserver

    def evaluate(world, step):
        return descend(forward(world, batch(step)) * world.part.max_val.clone())

    with warnings.catch_warnings(action="ignore"):
        assert_steps_match(
            world_with(part=MovingAveragePerChannelMinMaxObserver(ch_axis=1)), evaluate
        )


def test_named_objects(either_process):
    world = world_with(rng=np.random.default_rng(0), cache={"h": 0.0}, array=np.zeros(1))
    world.box = SimpleNamespace(steps=[])

    def evaluate(world, step):
        world.array += 1
        world.box.steps.append(step)
        y = world.net(batch(step)) * world.rng.random() + world.cache["h"] + world.array[0] / 9
        world.cache["h"] = y.detach().mean()
        return descend(y)

    assert_steps_match(world, evaluate, restore=lambda w: [w.rng, w.cache, w.array, w.box])
    for bad in (world.net, [iter([])], [1]):
        with pytest.raises(TypeError, match="restore"):
            acss.SGD(world.net.parameters(), restore=bad)


def test_only_what_is_written_is_copied():
    world = world_with(part=nn.Sequential(nn.Linear(WIDTH, 5000), nn.ReLU(inplace=True)))
    world.part.requires_grad_(False).register_buffer("table", torch.ones(10**6))
    world.net.register_buffer("read_only", torch.from_numpy(np.broadcast_to(np.ones(1), 1).copy()))
    optimizer, versions = acss.SGD(world.net.parameters()), world.part.table._version

    def closure():
        features = world.part(batch(0))[:, :WIDTH] + world.part.table[0]
        return descend(world.net(features) * world.net.read_only)

    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
        for _ in range(3):
            optimizer.step(closure)
    copies = [e.input_shapes for e in profile.events() if e.name == "aten::clone"]
    assert all(np.prod(shapes[0]) < 1000 for shapes in copies) and copies
    assert world.part.table._version == versions
