"""Whole training steps on a real GPU, whose generator, backward thread and rounding a CPU lacks."""

import copy
import io
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import acss
from benchmarks import architectures
from helpers import assert_same, batches, closure_of, loss_of, network, objective, snapshot
from oracle import Oracle
from stacks import RULES, STEPS, TOLERANCE, in_thirds, optimizer_for, oracle_after

pytestmark = pytest.mark.gpu
GPU = "cuda"
each_rule = pytest.mark.parametrize("rule", RULES)
UNCAPPED = acss.Curvature(1e9, normalize=False)


@pytest.fixture
def steps():
    return batches(STEPS, device=GPU)


def train(model, optimizer, data, first_seed=0):
    for seed, x in enumerate(data, first_seed):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        optimizer.step(closure_of(model, x))


@each_rule
def test_dropout_and_batch_norm(rule, steps):
    oracle = oracle_after(rule, model := network().to(GPU), steps)
    train(model, optimizer_for(rule, model.parameters()), steps)
    oracle.assert_matches(model.parameters(), TOLERANCE)
    assert model[1].num_batches_tracked == STEPS


@each_rule
def test_the_gpu_as_the_default_device(rule, steps):
    oracle = oracle_after(rule, model := network().to(GPU), steps)
    with torch.device(GPU):
        train(model, optimizer_for(rule, model.parameters()), steps)
    oracle.assert_matches(model.parameters(), TOLERANCE)


@each_rule
def test_grad_scaler_with_accumulation(rule, steps):
    model, scaler = network().to(GPU), torch.amp.GradScaler(GPU, 1024.0, growth_interval=2)
    oracle = oracle_after(rule, model, steps, in_thirds)
    optimizer = optimizer_for(rule, model.parameters())

    def closure(x):
        total = 0
        for part in x.chunk(3):
            scaler.scale(loss := loss_of(model, part) / 3).backward()
            total += loss.detach()
        return total

    for seed, x in enumerate(steps):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        acss.measure(optimizer, partial(closure, x), scaler)
        scaler.step(optimizer)
        scaler.update()
    oracle.assert_matches(model.parameters(), TOLERANCE)


def reloaded(value, device=None):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), device, weights_only=True)


@each_rule
def test_resuming_bit_for_bit_from_a_checkpoint_on_the_cpu(rule, steps):
    optimizer = optimizer_for(rule, (model := network().to(GPU)).parameters())
    train(model, optimizer, steps[:5])
    resumed = optimizer_for(rule, (twin := copy.deepcopy(model)).parameters())
    resumed.load_state_dict(reloaded(optimizer.state_dict(), "cpu"))
    train(model, optimizer, steps[5:], 5)
    train(twin, resumed, steps[5:], 5)
    assert_same(snapshot(resumed), snapshot(optimizer))


@each_rule
def test_a_run_moves_to_the_cpu_and_back(rule):
    model, data = network(dropout=0), batches(STEPS)
    oracle = oracle_after(rule, model, data)
    optimizer = optimizer_for(rule, model.parameters())
    for device, part in zip((GPU, "cpu", GPU), data.chunk(3), strict=True):
        train(model.to(device), optimizer, part.to(device))
    oracle.assert_matches(model.parameters(), TOLERANCE)


@contextmanager
def refusing_to_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("state_dtype", [None, torch.int8])
@pytest.mark.parametrize("rule", ["None", "Normalized", "Clipped", "AutoLR", "SharpnessAware"])
def test_ordinary_steps_do_not_wait(rule, state_dtype, steps):
    model = nn.Sequential(nn.Linear(5, 2048), nn.Tanh(), nn.Linear(2048, 2)).to(GPU)
    optimizer = acss.AdamW(model.parameters(), step_size=RULES[rule][2], state_dtype=state_dtype)
    train(model, optimizer, data := steps.float())
    before = model[0].weight.clone()
    with refusing_to_wait():
        train(model, optimizer, data)
    assert not torch.equal(before, model[0].weight)


def test_auto_probing_waits_only_when_it_probes_and_hears_of_a_spike(steps):
    model, x = network(dropout=0).to(GPU), steps[0]
    optimizer = acss.SGD(model.parameters(), 1e-5, step_size=acss.Curvature(probe_every="auto"))
    train(model, optimizer, [x] * 70)  # the last probe was the 63rd step, and the next is far off
    probes = optimizer.stats.probes.item()
    with refusing_to_wait():
        optimizer.step(lambda: (100 * loss_of(model, x)).backward())
        train(model, optimizer, [x] * 8)
    assert optimizer.stats.probes == probes
    train(model, optimizer, [x])
    assert optimizer.stats.probes == probes + 1


def first_ratio(model, loss, lr):
    """The float64 oracle's."""
    oracle = Oracle("SGD", model.parameters(), UNCAPPED, lr=lr)
    oracle.step(*objective(model, loss))
    return oracle.ratios[0]


@pytest.mark.parametrize("lr", [1e-6, 1e-3])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
def test_the_ratio_stays_near_float64s_under_tf32_and_autocast(autocast, lr):
    layers = nn.Conv2d(16, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Tanh(), nn.Conv2d(64, 8, 3)
    model, x = nn.Sequential(*layers).to(GPU), torch.randn(16, 16, 16, 16, device=GPU)

    def loss(model):
        return (model(x.to(model[0].weight.dtype)).to(model[0].weight.dtype) - 1).square().mean()

    def closure():
        with torch.autocast(GPU, autocast, enabled=autocast is not None):
            value = loss(model)
        value.backward()

    right, optimizer = first_ratio(model, loss, lr), acss.SGD(model.parameters(), lr)
    optimizer.step_size = UNCAPPED
    optimizer.step(closure)
    assert optimizer.stats.ratio.item() == pytest.approx(right, rel=0.25)


def test_a_resnet_in_cudnn_counts_each_batch_once():
    model = architectures.resnet((1, 1, 1, 1), False).to(GPU, memory_format=torch.channels_last)
    x, labels = torch.randn(16, 3, 64, 64, device=GPU), torch.arange(16, device=GPU)
    optimizer = acss.AdamW(model.parameters(), 1e-4)
    for _ in range(3):
        (twin := copy.deepcopy(model))(x)
        optimizer.step(lambda: F.cross_entropy(model(x), labels).backward())
        torch.testing.assert_close(list(model.buffers()), list(twin.buffers()))
    assert optimizer.stats.skipped == 0


@pytest.mark.filterwarnings("ignore:::torch")
@pytest.mark.parametrize("way", ["eager", "checkpoint", "reentrant", "default", "reduce-overhead"])
def test_attention_with_dropout_draws_the_same_masks_in_the_probe(way):
    layer = nn.TransformerEncoderLayer(64, 2, 128, 0.3, "gelu", batch_first=True)
    model, x = layer.to(GPU), torch.randn(4, 128, 64, device=GPU, requires_grad=True)
    target, forward = torch.randn_like(x), model
    if way in ("checkpoint", "reentrant"):
        forward = partial(checkpoint, model, use_reentrant=way == "reentrant")
    elif way != "eager":
        torch.compiler.reset()
        forward = torch.compile(model, mode=way)
    optimizer = acss.SGD(model.parameters(), 1e-4, step_size=acss.Curvature(1e3))
    losses = set()
    for _ in range(12):
        optimizer.step(lambda: losses.add(_descend(F.mse_loss(forward(x), target), optimizer)))
        assert optimizer.stats.ratio == 1e3  # other masks would give less than 10
        assert optimizer.stats.grad_change > 0
    assert len(losses - {None}) >= 12


def _descend(loss, optimizer):
    loss.backward()
    return None if optimizer.probing else loss.item()


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return loss_of(self.net, x)


@pytest.mark.filterwarnings("ignore:::torch")
@pytest.mark.parametrize("rule", ["Curvature", "Curvature-held", "SharpnessAware", "AutoLR"])
@pytest.mark.parametrize("way", ["reduce-overhead", "make_graphed_callables"])
def test_a_model_and_its_loss_in_a_cuda_graph(way, rule, steps):
    def run(model, forward):
        optimizer, losses = optimizer_for(rule, model.parameters()), []

        def closure(x):
            (loss := forward(x)).backward()
            return loss

        for x in steps:
            losses.append(optimizer.step(partial(closure, x)).item())
            if way == "reduce-overhead":  # another graph, which takes the last one's memory
                with torch.no_grad():
                    losses.append(forward(x).item())
        return losses, model.state_dict()

    graphed = copy.deepcopy(model := WithLoss(network(dropout=0)).to(GPU))
    if way == "reduce-overhead":
        torch.compiler.reset()
        forward = torch.compile(graphed, mode=way)
    else:
        forward = torch.cuda.make_graphed_callables(graphed, (steps[0].clone(),))
        graphed.load_state_dict(model.state_dict())  # capturing has run the norm layer
    torch.testing.assert_close(run(graphed, forward), run(model, model), rtol=1e-6, atol=1e-7)


@pytest.mark.filterwarnings("ignore:::torch")
def test_an_output_of_a_cuda_graph_that_is_edited_in_place(steps):
    def run(compile):
        model = network(dropout=0).to(GPU)
        optimizer, teacher = optimizer_for("Curvature", model.parameters()), compile(torch.cos)
        for x in steps:
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.step(lambda x=x: loss_of(model, teacher(x).div_(2)).backward())
        return model.state_dict()

    torch.compiler.reset()
    graphed = run(partial(torch.compile, mode="reduce-overhead"))
    torch.testing.assert_close(graphed, run(lambda function: function))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_buffers_that_the_backward_thread_writes(is_reentrant, steps):
    model, x = network().to(GPU), steps[0].clone().requires_grad_()
    optimizer = acss.SGD(model.parameters(), 1e-3)

    def evaluate(model):
        checkpoint(model, x, use_reentrant=is_reentrant).square().mean().backward()

    for _ in range(4):
        evaluate(twin := copy.deepcopy(model))
        optimizer.step(partial(evaluate, model))
        assert_same(list(model.buffers()), list(twin.buffers()))


@pytest.fixture(scope="module")
def nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@each_rule
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_one_rank_of_nccl(rule, wrapper, nccl, steps):
    oracle = oracle_after(rule, model := network().to(GPU), steps)
    if wrapper == "DDP":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        fully_shard(model[0], mesh=(mesh := init_device_mesh(GPU, (1,))))
        fully_shard(model, mesh=mesh)
    train(model, optimizer_for(rule, model.parameters()), steps)
    whole = [p.full_tensor() if wrapper == "FSDP2" else p for p in model.parameters()]
    oracle.assert_matches(whole, TOLERANCE)
