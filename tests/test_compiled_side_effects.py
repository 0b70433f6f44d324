"""A probe leaves no trace when the closure runs compiled code, whose ops nothing can watch."""

import copy
import cProfile
import pickle
import pstats
import subprocess
import sys
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import acss
from stateful import (
    LOOSE_EFFECTS,
    PARTS,
    WIDTH,
    aot_compile,
    assert_steps_match,
    assert_unrehearsed_steps_match,
    batch,
    descend,
    forward,
    world_with,
)


def compiled(world):
    torch.compiler.reset()
    function = torch.compile(partial(forward, world), backend="aot_eager", dynamic=True)
    return lambda step: descend(function(batch(step)))


@pytest.mark.parametrize(
    "part", ["batch norm", "spectral norm", "cache", "codebook", "teacher", "dropout"]
)
def test_a_foreign_part_in_compiled_code(part):
    world = world_with(part=PARTS[part]())
    assert_steps_match(world, lambda w, step: descend(forward(w, batch(step))), wrap=compiled)


def test_compiled_code_that_switches_to_training():
    def between(world, step):
        world.part.train(step >= 3)

    world = world_with(part=nn.BatchNorm1d(WIDTH))
    assert_steps_match(
        world, lambda w, step: descend(forward(w, batch(step))), 6, between, compiled
    )


def test_compiled_code_that_starts_to_write_leaves_no_trace():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))
            self.counts = False

        def forward(self, x):
            if self.counts:
                self.count += 1
            return x.tanh()

    world = world_with(part=Late())

    def between(world, step):
        world.part.counts = step >= 4

    assert_steps_match(
        world, lambda w, step: descend(forward(w, batch(step))), 7, between, compiled
    )
    assert world.part.count == 3


@pytest.mark.parametrize("part", ["batch norm", "codebook", "rebinding codebook"])
@pytest.mark.parametrize("replaced", ["module", "buffers"])
def test_a_replacement_in_compiled_code(replaced, part):
    def between(world, step):
        if step == 4 and replaced == "module":
            world.spare = world.part[0]  # freeing it would have the code compiled again
            world.part[0] = copy.deepcopy(world.spare)
        elif step == 4:
            world.part.float().double()

    world = world_with(part=nn.Sequential(PARTS[part]().requires_grad_(False)))
    assert_compiled_steps_match(world, as_attribute, between)


@pytest.mark.parametrize("start", [0, 5])
def test_a_new_head_in_compiled_code(start):
    world = world_with(heads=nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(4)))

    def evaluate(world, step, run=lambda net, head, x: head(net(x))):
        return descend(run(world.net, world.heads[max(step - start, 0)], batch(step)))

    def wrap(world):
        torch.compiler.reset()
        run = torch.compile(lambda net, head, x: head(net(x)), backend="aot_eager")
        return partial(evaluate, world, run=run)

    assert_steps_match(world, evaluate, start + 4, wrap=wrap)


def test_compiled_code_that_cannot_run_eagerly_asks_for_names():
    def forward_if_compiled(world, x):
        y = forward(world, x)
        if not torch.compiler.is_compiling():
            raise torch.OutOfMemoryError
        return y

    def wrap(world):
        torch.compiler.reset()
        function = torch.compile(partial(forward_if_compiled, world), backend="aot_eager")
        return lambda step: descend(function(batch(step)))

    def evaluate(world, step):
        return descend(forward(world, batch(step)))

    with pytest.raises(RuntimeError, match=r"restore=\[model\]"):
        assert_steps_match(world_with(part=PARTS["codebook"]()), evaluate, wrap=wrap)
    world = world_with(part=PARTS["codebook"]())
    assert_steps_match(world, evaluate, wrap=wrap, restore=lambda world: [world.part])


def assert_compiled_steps_match(world, build, between=None):
    """`build(world, compile)` gives the forward pass, as a function of the batch."""

    def with_backward(world, compile):
        function = build(world, compile)
        return lambda x: descend(function(x))

    assert_unrehearsed_steps_match(world, with_backward, between)


def take_turns(world, step):
    """Neither is freed, since that would have the code compiled again."""
    if step in (4, 7):
        world.part, world.spare = world.spare, world.part


def as_argument(world, compile):
    function = compile(lambda part, x: part(world.net(x)))
    return lambda x: function(world.part, x)


def in_a_new_wrapper(world, compile):
    function = compile(lambda model, x: model(x))
    return lambda x: function(nn.Sequential(world.net, world.part), x)


def as_attribute(world, compile):
    return compile(lambda x: world.part(world.net(x)))


def as_global(world, compile):
    """Of a function that the compiled one calls."""
    variables = {}
    apply = eval("lambda x: part(x)", variables)
    function = compile(lambda x: apply(world.net(x)))
    return lambda x: variables.update(part=world.part) or function(x)


Pair = namedtuple("Pair", "net part")


class Slotted:
    __slots__ = ("hidden",)

    @property
    def parts(self):
        return self.hidden


def in_containers(world, compile):
    holder = Slotted()
    function = compile(lambda x: holder.parts["last"][1].part(world.net(x)))

    def run(x):
        holder.hidden = {"last": [None, Pair(None, world.part)]}
        return function(x)

    return run


def after_a_graph_break(world, compile):
    def function(x):
        y = world.net(x)
        torch._dynamo.graph_break()
        return world.part(y)

    return compile(function)


def compiled_apart(world, compile):
    parts = {id(part): compile(part) for part in (world.part, world.spare)}
    return lambda x: parts[id(world.part)](world.net(x))


def beside_compiled_code(world, compile):
    net = compile(world.net)
    return lambda x: world.part(net(x))


def by_another_method(world, compile):
    net = compile(world.net)
    return lambda x: world.part.forward(net(x))


def left_uncompiled(world, compile):
    apply = torch.compiler.disable(lambda x: world.part(x))
    return compile(lambda x: apply(world.net(x)))


class Remembering(nn.Module):
    """All of its state is in an attribute that it replaces."""

    def __init__(self):
        super().__init__()
        self.state = SimpleNamespace(last=torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, x):
        y = (x + self.state.last).tanh()
        self.state.last = y.detach().mean(0)
        return y


def two_of(make):
    torch.manual_seed(0)
    return world_with(part=make(), spare=make())


WAYS = [as_argument, as_attribute, as_global, in_containers, after_a_graph_break, compiled_apart]
WAYS += [beside_compiled_code, by_another_method, left_uncompiled, in_a_new_wrapper]


@pytest.mark.parametrize("way", WAYS)
def test_a_module_that_takes_anothers_place(way):
    names = "batch norm", "codebook", "rebinding codebook"
    world = two_of(lambda: nn.Sequential(*(PARTS[name]() for name in names), Remembering()))
    assert_compiled_steps_match(world, way, take_turns)


def test_a_module_that_takes_anothers_place_and_writes_its_parameters():
    class Averaged(nn.Linear):
        def forward(self, x):
            y = x + self.bias.detach().square()
            with torch.no_grad():
                self.bias.lerp_(x.mean(0), 0.5)
            return y

    assert_compiled_steps_match(two_of(partial(Averaged, 1, WIDTH)), as_argument, take_turns)


def absorb(memory, y):
    output = y - memory.clone()
    memory.lerp_(y.detach().mean(0), 0.5)
    return output


def absorb_into_new_memory(memory, y):
    memory.data = memory.lerp(y.detach().mean(0), 0.5)
    return y - memory


@pytest.mark.parametrize("absorb", [absorb, absorb_into_new_memory])
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_tensor_that_takes_anothers_place(where, absorb):
    def build(world, compile):
        if where == "inside":
            return compile(lambda x: absorb(world.part, world.net(x)))
        net = compile(world.net)
        return lambda x: absorb(world.part, net(x))

    assert_compiled_steps_match(two_of(lambda: torch.randn(WIDTH).double()), build, take_turns)


@pytest.mark.parametrize("effect", LOOSE_EFFECTS)
def test_an_effect_beside_compiled_code_that_starts_late(effect):
    def build(world, compile):
        net = compile(world.net)

        def run(x):
            y = net(x) + world.bank.mean(0)
            if world.step > 3:
                LOOSE_EFFECTS[effect](world, y)
            return y

        return run

    world = world_with(bank=torch.randn(2, WIDTH).double(), generator=torch.Generator())
    world.leaf = torch.zeros((), dtype=torch.float64, requires_grad=True)
    assert_compiled_steps_match(world, build, lambda world, step: vars(world).update(step=step))


def test_watching_goes_on_after_compiled_code_raises_and_keeps_other_modes():
    def fail(x):
        raise ValueError

    def build(world, compile):
        net, failing = compile(world.net), compile(lambda x: torch.compiler.disable(fail)(x + 1))

        def run(x):
            with torch.device("meta"), pytest.raises(ValueError):
                failing(x)
            with torch.device("meta"):
                y = net(x)
                assert torch.empty(1).is_meta
            return absorb(world.part, y)

        return run

    assert_compiled_steps_match(two_of(lambda: torch.randn(WIDTH).double()), build, take_turns)
    assert not torch.overrides.has_torch_function((batch(0),))


def test_steady_steps_evaluate_twice_and_copy_neither_batch_nor_teacher():
    """With a new loss module and batch on each step, an edited output, and a late teacher."""
    torch.compiler.reset()
    net, teacher = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1 << 14).requires_grad_(False)
    optimizer, function, counts = acss.SGD(net.parameters(), 0.01), aot_compile(net), []

    noise = aot_compile(lambda target: target.cos())

    def closure(x, loss_of, step):
        counts.append(step)
        target = teacher(x[:1]).mean() if step == 6 else torch.zeros(())
        loss_of(function(x).sin().mean() + noise(target).mul_(0), target).backward()

    for step in range(7):
        x, loss_of = torch.randn(1 << 13, WIDTH), nn.MSELoss()
        with torch.profiler.profile(record_shapes=True) as profile:
            optimizer.step(partial(closure, x, loss_of, step))
    assert [counts.count(step) for step in (4, 5, 6)] == [2, 2, 2]
    copies = [e.input_shapes[0] for e in profile.events() if e.name == "aten::clone"]
    assert [4] in copies and [x.nbytes] not in copies and [teacher.weight.nbytes] not in copies


def test_an_edited_output_whose_memory_the_next_run_takes_back():
    """As a CUDA graph does, with this call. Nothing can be put back there."""

    def build(world, compile):
        net, teacher, outputs = compile(world.net), compile(lambda x: x.cos()), []

        def run(x):
            while outputs:
                torch._C._set_storage_data_ptr_access_error_msg(outputs.pop()._cdata, "overwritten")
            target = teacher(x).div_(2)
            outputs.append(target.untyped_storage())
            return net(x) - target

        return run

    assert_compiled_steps_match(world_with(), build)


def test_a_profiler_can_run_meanwhile():
    with cProfile.Profile() as profile:
        assert_compiled_steps_match(two_of(PARTS["batch norm"]), beside_compiled_code, take_turns)
    assert "take_turns" in pstats.Stats(profile).get_stats_profile().func_profiles


def test_the_optimizer_can_still_be_copied_and_pickled():
    net = nn.Linear(WIDTH, WIDTH).double()
    optimizer, function = acss.SGD(net.parameters(), 0.01), aot_compile(net)
    for _ in range(3):
        optimizer.step(lambda: descend(function(batch(0))))
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert twin.stats.probes == 3


def test_monitoring_ends_with_the_optimizer():
    code = """if True:
        import gc, sys, torch, acss

        def is_monitored():
            return any(sys.monitoring.get_events(tool) for tool in range(6))

        net = torch.nn.Linear(2, 2)
        for model in (net, torch.compile(net, backend="eager")):
            optimizer = acss.SGD(net.parameters(), 0.1)
            optimizer.step(lambda: model(torch.ones(2)).square().sum().backward())
            assert is_monitored() == (model is not net)
        del optimizer
        gc.collect()
        assert not is_monitored()
    """
    subprocess.run([sys.executable, "-c", code], check=True)
