"""A probe leaves no trace of Python code that a backward pass or a compiled function calls."""

import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import acss
from acss_kernels.torch_private import active_modes
from stateful import (
    LOOSE_EFFECTS,
    WIDTH,
    aot_compile,
    assert_steps_match,
    assert_unrehearsed_steps_match,
    batch,
    descend,
    world_with,
)

# Each place takes the network, an effect that is a function of a tensor, and `torch.compile` or
# a stand-in for it. It gives a function that runs both passes on a batch.


def tensor_hook(net, effect, compile):
    def run(x):
        (y := net(x)).register_hook(effect)
        return descend(y)

    return run


def parameter_hook(net, effect, compile):
    def run(x):
        with net.bias.register_post_accumulate_grad_hook(lambda bias: effect(bias.grad[None])):
            return descend(net(x))

    return run


class Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, effect):
        ctx.effect = effect
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.effect(grad)
        return grad, None


def custom_backward(net, effect, compile):
    return lambda x: descend(Calling.apply(net(x), effect))


def autograd_grad(net, effect, compile):
    def run(x):
        loss = Calling.apply(net(x), effect).sin().mean()
        net.weight.grad, net.bias.grad = torch.autograd.grad(loss, [net.weight, net.bias])

    return run


def after_a_nested_backward(net, effect, compile):
    return lambda x: descend(
        checkpoint(torch.sin, Calling.apply(net(x), effect), use_reentrant=True)
    )


def hook_between_graphs(net, effect, compile):
    first, second = compile(net), compile(lambda y: y.sin())
    return lambda x: descend(
        checkpoint(second, Calling.apply(first(x), effect), use_reentrant=False)
    )


def disabled_function(net, effect, compile):
    disabled = torch.compiler.disable(effect, reason="a test")

    def function(x):
        disabled(y := net(x))
        return y.sin()

    compiled = compile(function)
    return lambda x: descend(compiled(x))


def backward_in_a_compiled_function(net, effect, compile):
    hide = torch.compiler.disable(lambda y: Calling.apply(y, torch.compiler.disable(effect)))
    return compile(lambda x: descend(hide(net(x))))


def assert_late_effect_matches(build, device="cpu"):
    """It starts after the first rehearsals, and later moves to another tensor."""

    def between(world, step):
        world.is_on = step >= 4
        if step == 6:
            world.bank, world.spare = world.spare, world.bank

    bank, spare = (torch.randn(2, WIDTH).to(device, torch.float64) for _ in range(2))
    world = world_with(bank=bank, spare=spare, generator=torch.Generator(device))
    world.net.to(device)
    assert_unrehearsed_steps_match(world, build, between, device)


def build_in(place, effect, world, compile):
    def apply(values):
        if world.is_on:
            LOOSE_EFFECTS[effect](world, values)

    return place(world.net, apply, compile)


PLACES = [tensor_hook, parameter_hook, custom_backward, autograd_grad, after_a_nested_backward]
PLACES += [hook_between_graphs, disabled_function, backward_in_a_compiled_function]


@pytest.mark.parametrize("effect", ["operator", "data"])
@pytest.mark.parametrize("place", PLACES)
def test_a_write_that_starts_late_and_moves(place, effect):
    assert_late_effect_matches(partial(build_in, place, effect))


@pytest.mark.gpu
@pytest.mark.parametrize("place", PLACES)
def test_a_write_on_a_gpu(place):
    assert_late_effect_matches(partial(build_in, place, "operator"), "cuda")


def test_a_write_on_autograds_own_thread():
    subprocess.run([sys.executable, Path(__file__).with_name("device_thread.py")], check=True)


@pytest.mark.parametrize("change", ["in place", "data", "setattr", "unread", "inference mode"])
def test_a_function_that_the_compiler_skips(change):
    """It does so for a graph break in a loop, and still compiles the functions that it calls."""

    def build(world, compile):
        def function(x):
            for _ in range(2):
                x = world.net(x)
                torch._dynamo.graph_break()
                if not world.is_on:
                    continue
                if change == "unread":
                    world.bank.data = x.detach()[:2].clone()
                    continue
                x = x + world.bank.mean() + torch.rand((), generator=world.generator)
                if change == "in place":
                    world.bank[1:] += x.detach().mean()
                elif change == "data":
                    world.bank.data = world.bank + x.detach().mean()
                else:
                    values = world.bank + x.detach().mean()
                    with torch.inference_mode(change == "inference mode"):
                        setattr(world.bank, "data", values)  # noqa: B010
            return x

        compiled = compile(function)
        return lambda x: descend(compiled(x))

    assert_late_effect_matches(build)


@pytest.mark.parametrize("compiles", [False, True])
def test_no_watch_stays_on_after_a_hook_raises(compiles):
    def fail(grad):
        if optimizer.stats.probes == 4:
            raise KeyError

    torch.compiler.reset()
    net = nn.Linear(WIDTH, WIDTH).double()
    optimizer = acss.SGD(net.parameters(), 0.01)
    run = custom_backward(aot_compile(net) if compiles else net, fail, None)
    with torch.device("cpu"):
        modes = active_modes()
        with pytest.raises(KeyError):
            for _ in range(5):
                optimizer.step(partial(run, batch(0)))
        assert active_modes() == modes


def test_the_copy_of_an_edited_gradient_is_freed_with_it():
    """Or a deep model would keep a few such copies for each layer, until the step ends."""
    net, gradients, alive = nn.Linear(WIDTH, WIDTH).double(), [], []
    optimizer = acss.SGD(net.parameters(), 0.01)

    def halve(grad):
        alive.append(sum(each() is not None for each in gradients))
        gradients.append(weakref.ref(grad.mul_(0.5).untyped_storage()))

    def closure():
        y = net(batch(0))
        for _ in range(8):
            y = Calling.apply(y, halve).sin()
        descend(y)

    for _ in range(4):
        optimizer.step(closure)
    assert max(alive) <= 1


@pytest.mark.parametrize("edited", ["incoming", "accumulated"])
def test_a_hook_that_edits_the_gradient_in_place(edited):
    def mask_in_place(weight):
        weight.grad.mul_(torch.eye(WIDTH))

    def evaluate(world, step):
        weight = world.net.weight
        if edited == "incoming":
            hook = weight.register_hook(lambda grad: grad.mul_(torch.eye(WIDTH)))
        else:
            hook = weight.register_post_accumulate_grad_hook(mask_in_place)
        with hook:
            return descend(world.net(batch(step)))

    assert_steps_match(world_with(), evaluate)


def test_an_array_that_is_written_through_a_passing_tensor():
    total, net = np.zeros(1), nn.Linear(WIDTH, WIDTH).double()
    optimizer = acss.SGD(net.parameters(), 0.01)
    run = custom_backward(net, lambda grad: torch.from_numpy(total).add_(1), None)
    for _ in range(5):
        optimizer.step(partial(run, batch(0)))
    assert total == 5


def test_steps_that_are_themselves_taken_in_a_backward_pass():
    """As the inner solver of an implicit layer takes them."""

    def evaluate(world, step):
        return descend(world.net(batch(step)) * world.leaf.exp())

    def solve(_):
        world = world_with(leaf=torch.zeros((), dtype=torch.float64, requires_grad=True))
        with torch.enable_grad():
            assert_steps_match(world, evaluate)

    Calling.apply(torch.ones((), requires_grad=True), solve).backward()


@pytest.mark.parametrize("compiles", [False, True])
def test_another_optimizer_that_starts_to_step_in_a_hook(compiles):
    def build(world, compile):
        net = compile(world.net) if compiles else world.net

        def step(param):
            if world.is_on:
                torch.optim.SGD([param], 0.1).step()
            param.grad = None

        def run(x):
            with world.bank.requires_grad_().register_post_accumulate_grad_hook(step):
                return descend(net(x) + world.bank.mean(0))

        return run

    assert_late_effect_matches(build)
