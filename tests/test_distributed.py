"""Each distributed set-up must end where the one-process oracle does."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

import acss
from acss.distributed import reduce_over
from helpers import assert_same, batches, closure_of, loss_of
from ranks import on_ranks
from stacks import RULES, STEPS, TOLERANCE, optimizer_for, oracle_after
from stateful import PARTS

DATA = batches(STEPS, rows=16)


def network():
    """Its last layer has two rows, so two of four ranks get an empty shard."""
    torch.manual_seed(0)
    layers = nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)
    return nn.Sequential(*layers).double()


def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def own_rows(x, parts=None):
    """With fewer parts than ranks, neighbouring ranks see the same rows."""
    parts = parts or dist.get_world_size()
    return x.chunk(parts)[dist.get_rank() * parts // dist.get_world_size()]


def whole(model):
    if hasattr(model, "reshard"):
        model.reshard()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def train(rule, model, parts=None, data=DATA, optimizer=None):
    optimizer = optimizer or optimizer_for(rule, model.parameters())
    for x in data:
        optimizer.zero_grad()
        optimizer.step(closure_of(model, own_rows(x, parts)))
    return optimizer


def assert_right(rule, model, reference=None):
    oracle_after(rule, reference or network(), DATA).assert_matches(whole(model), TOLERANCE)


def sharded(model, device_mesh=None, **options):
    device_mesh = device_mesh or mesh(dp=dist.get_world_size())
    fully_shard(model[0], mesh=device_mesh, **options)
    return fully_shard(model, mesh=device_mesh, **options)


def tensor_parallel(device_mesh):
    plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
    return tp.parallelize_module(network(), device_mesh, plan)


def ddp(rule):
    train(rule, model := DistributedDataParallel(network()))
    assert_right(rule, model)


def ddp_with_bucket_views_unused_parameters_and_no_sync(rule):
    reference = network()
    reference[2].unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    model = DistributedDataParallel(
        copy.deepcopy(reference), gradient_as_bucket_view=True, find_unused_parameters=True
    )
    optimizer = optimizer_for(rule, model.parameters())

    def closure(x):
        optimizer.zero_grad()
        total = 0
        for context, part in zip((model.no_sync, nullcontext), own_rows(x).chunk(2), strict=True):
            with context():
                (loss := loss_of(model, part) / 2).backward()
            total += loss.detach()
        return total

    for x in DATA:
        optimizer.step(partial(closure, x))
    assert_right(rule, model, reference)


def fsdp2(rule):
    train(rule, model := sharded(network()))
    assert_right(rule, model)


def fsdp2_that_stays_gathered_with_measure(rule):
    model = sharded(network(), reshard_after_forward=False)
    optimizer = optimizer_for(rule, model.parameters())
    model.set_reshard_after_backward(False)
    for x in DATA:
        optimizer.zero_grad()
        acss.measure(optimizer, closure_of(model, own_rows(x)))
        optimizer.step()
        for module in (model, model[0]):
            module.reshard()
    assert_right(rule, model)


def tensor_parallelism_beside_plain_parameters(rule):
    train(rule, model := tensor_parallel(mesh(tp=dist.get_world_size())), parts=1)
    assert_right(rule, model)


def sequence_parallelism_with_partial_gradients(rule):
    plan = {
        "0": tp.ColwiseParallel(),
        "2": tp.RowwiseParallel(output_layouts=Shard(0)),
        "3": tp.SequenceParallel(sequence_dim=0),
        "4": tp.ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate()),
    }
    model = tp.parallelize_module(network(), mesh(tp=dist.get_world_size()), plan)
    train(rule, model, parts=1)
    assert model[3].weight.grad.placements[0].is_partial()
    assert_right(rule, model)


def hsdp(rule):
    train(rule, model := sharded(network(), mesh(replicas=2, shards=2)))
    assert_right(rule, model)


def fsdp2_over_tensor_parallelism(rule):
    both = mesh(dp=2, tp=2)
    train(rule, model := sharded(tensor_parallel(both["tp"]), both["dp"]), parts=2)
    assert_right(rule, model)


def collectives_per_step():
    for model, expected in ((DistributedDataParallel(network()), []), (sharded(network()), [3])):
        optimizer = train("Curvature", model, data=DATA[:2])
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            train("Curvature", model, data=DATA[2:3], optimizer=optimizer)
        assert [call.args[0].numel() for call in all_reduce.call_args_list] == expected


def one_ranks_overflow_skips_every_rank():
    model = sharded(network())
    optimizer, before = optimizer_for("Curvature", model.parameters()), whole(model)

    def closure():
        loss_of(model, own_rows(DATA[0])).backward()
        if optimizer.probing and dist.get_rank() == 1:
            model[0].weight.grad.to_local().fill_(torch.inf)

    optimizer.step(closure)
    assert optimizer.stats.skipped == 1
    assert_same(whole(model), before)


def bfloat16_shards_keep_their_low_bits():
    model = sharded(network().bfloat16())
    optimizer = acss.SGD(model.parameters(), lr=1e-4, step_size=acss.Clipped(1e9))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    for _ in range(1000):
        optimizer.step()
    assert_same(model[3].weight.full_tensor(), torch.full((8,), 0.9).bfloat16())


def refusals():
    model = DistributedDataParallel(network())
    with pytest.raises(NotImplementedError, match="ZeroRedundancyOptimizer"):
        train("Curvature", model, optimizer=ZeroRedundancyOptimizer(model.parameters(), acss.AdamW))
    plain = ZeroRedundancyOptimizer(
        model.parameters(), acss.AdamW, step_size=None, **RULES["None"][1]
    )
    train("None", model, optimizer=plain)
    assert_right("None", model)
    for keeps_params in (False, True):
        model = FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), use_orig_params=keeps_params
        )
        with pytest.raises(NotImplementedError, match="FSDP1"):
            train("Curvature", model)


def checkpoint_of(model, optimizer, options):
    parts = get_state_dict(model, optimizer, options=options)
    return dict(zip(("model_state_dict", "optim_state_dict"), parts, strict=True))


def save(rule, folder, flatten):
    optimizer = train(rule, model := sharded(network()), data=DATA[:4])
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    dcp.save(checkpoint_of(model, optimizer, options), checkpoint_id=folder / f"{rule}-{flatten}")


def resume(rule, folder, flatten):
    optimizer = optimizer_for(rule, (model := sharded(network())).parameters())
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    checkpoint = checkpoint_of(model, optimizer, options)
    dcp.load(checkpoint, checkpoint_id=folder / f"{rule}-{flatten}")
    set_state_dict(model, optimizer, **checkpoint, options=options)
    train(rule, model, data=DATA[4:], optimizer=optimizer)
    assert_right(rule, model)


def wide_network():
    """It has uneven shards, rows with a tail, and rows too short to be sharded in 8 bits."""
    torch.manual_seed(0)
    layers = nn.Linear(5, 900), nn.Linear(900, 7), nn.Linear(7, 101), nn.Linear(101, 67)
    return nn.Sequential(*layers).bfloat16()


def set_gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    for param in model.parameters():
        grad = (torch.randn(param.shape, generator=generator) + 0.5).to(param.dtype)
        is_sharded = isinstance(param, DTensor)
        placed = is_sharded and distribute_tensor(
            grad, param.device_mesh, param.placements, src_data_rank=None
        )
        param.grad = placed if is_sharded else grad


def take_steps(model, steps, optimizer=None):
    """With 8-bit state, unless an optimizer is given."""
    optimizer = optimizer or acss.AdamW(model.parameters(), step_size=None, state_dtype=torch.int8)
    for step in steps:
        set_gradients(model, step)
        optimizer.step()
    return optimizer


def save_8_bits(folder, flatten):
    optimizer = take_steps(model := sharded(wide_network()), range(3))
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    dcp.save(checkpoint_of(model, optimizer, options), checkpoint_id=folder / f"int8-{flatten}")


def resume_8_bits(folder, flatten):
    optimizer = take_steps(model := sharded(wide_network()), ())
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    checkpoint = checkpoint_of(model, optimizer, options)
    dcp.load(checkpoint, checkpoint_id=folder / f"int8-{flatten}")
    set_state_dict(model, optimizer, **checkpoint, options=options)
    take_steps(model, range(3, 6), optimizer)
    take_steps(uninterrupted := sharded(wide_network()), range(6))
    assert_same(whole(model), whole(uninterrupted))
    take_steps(unsharded := wide_network(), range(6))
    assert_same(whole(model)[1:], whole(unsharded)[1:])
    assert optimizer.state[model[1].weight]["exp_avg_codes"].dtype == torch.int8


def whole_checkpoints_load_into_shards():
    """From 8 bits and from 32, also where a tensor's columns are sharded."""

    def make(is_parallel):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 1024), nn.Linear(1024, 100), nn.Linear(100, 64))
        plan = {"0": tp.ColwiseParallel(), "1": tp.RowwiseParallel(), "2": tp.RowwiseParallel()}
        return tp.parallelize_module(model, mesh(tp=2), plan) if is_parallel else model

    for state_dtype in (torch.int8, None):
        first = acss.AdamW((plain := make(False)).parameters(), 0, step_size=None)
        first.param_groups[0]["state_dtype"] = state_dtype
        take_steps(plain, range(5), first).param_groups[0]["lr"] = 1e-3
        second = take_steps(model := make(True), ())
        second.load_state_dict(first.state_dict())
        take_steps(plain, range(5, 8), first)
        take_steps(model, range(5, 8), second)
        assert "scales" in second.state[model[1].weight]
        for found, right, start in zip(*map(whole, (model, plain, make(False))), strict=True):
            assert (found - right).norm() < 0.05 * (right - start).norm()


def auto_lr_samples_shards_as_it_does_the_whole():
    rates = []
    for model in (wide_network().double(), sharded(wide_network().double())):
        optimizer = acss.AdamW(model.parameters(), step_size=acss.AutoLR())
        rates.append(take_steps(model, range(20), optimizer).explain())
    assert rates[0] == rates[1]


def resume_from_rank_0(rule):
    optimizer = train(rule, model := sharded(network()), data=DATA[:4])
    full = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    if not optimizer.state:  # torch cannot load a full checkpoint without a tensor in it
        return
    checkpoint = checkpoint_of(model, optimizer, full)
    assert bool(checkpoint["optim_state_dict"]) == (dist.get_rank() == 0)
    optimizer = optimizer_for(rule, (model := sharded(network())).parameters())
    set_model_state_dict(model, checkpoint["model_state_dict"], options=full)
    set_optimizer_state_dict(model, optimizer, checkpoint["optim_state_dict"], options=full)
    train(rule, model, data=DATA[4:], optimizer=optimizer)
    assert_right(rule, model)


def resume_through_accelerate(folder):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import load_fsdp_optimizer, save_fsdp_optimizer

    accelerator, rule = Accelerator(cpu=True), "Curvature-held"
    for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=kind, sync_module_states=False
        )
        optimizer = train(rule, model := sharded(network()), data=DATA[:4])
        optimizer.zero_grad()
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
        optimizer = optimizer_for(rule, model.parameters())
        load_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
        train(rule, model, data=DATA[4:], optimizer=optimizer)
        assert_right(rule, model)


def averaging_by_hand():
    def average(model):
        for param in model.parameters():
            dist.all_reduce(param.grad.div_(dist.get_world_size()))

    optimizer = optimizer_for("Curvature", (model := network()).parameters())
    acss.measure(optimizer, closure_of(model, own_rows(DATA[0])))
    average(model)
    with pytest.raises(RuntimeError, match="Move the averaging"):
        optimizer.step()
    optimizer.zero_grad()
    for x in DATA:
        optimizer.step(lambda x=x: (closure_of(model, own_rows(x))(), average(model)))
    assert_right("Curvature", model)


def clipping_in_jobs_that_are_unrelated():
    optimizer = optimizer_for("Curvature", (model := network()).parameters())
    for x in DATA:
        acss.measure(optimizer, closure_of(model, x))
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    oracle_after("Curvature", network(), DATA, clip=0.1).assert_matches(whole(model), TOLERANCE)


def pipeline_stages_are_refused():
    stage, x = nn.Linear(5, 5).double(), DATA[0].clone()

    def closure():
        if dist.get_rank() == 1:
            dist.recv(x, 0)
        stage(x).square().mean().backward()
        if dist.get_rank() == 0:
            dist.send(stage(x).detach(), 1)

    with pytest.raises(NotImplementedError, match="Pipeline"):
        acss.AdamW(stage.parameters()).step(closure)


def one_ranks_next_batch_stops_every_rank():
    for model in (DistributedDataParallel(network()), sharded(network())):
        loader = iter(DATA if dist.get_rank() else DATA[:1].expand_as(DATA))
        with pytest.raises(RuntimeError, match="does not repeat"):
            acss.AdamW(model.parameters()).step(
                lambda m=model, xs=loader: closure_of(m, next(xs))()
            )


def stateful_parts_count_one_evaluation():
    for wrap in (DistributedDataParallel, sharded):
        parts = (PARTS[name]() for name in ("batch norm", "teacher", "experts"))
        model = wrap(inner := nn.Sequential(nn.Linear(5, 4), *parts, nn.Linear(4, 2)).double())
        train("Curvature", model)
        assert inner[1].num_batches_tracked == inner[2].calls == inner[3].histogram[0] == STEPS


def one_rank_swaps_a_module_in_compiled_code():
    """No rehearsal can come forward for it, since the other rank would not join in."""
    for wrap in (DistributedDataParallel, sharded):
        torch.compiler.reset()
        model, critics = network(), [nn.BatchNorm1d(2).double() for _ in range(2)]
        model[2].compile(backend="aot_eager")
        model = wrap(model)
        judge = torch.compile(lambda critic, y: critic(y).sin().mean(), backend="aot_eager")
        optimizer = optimizer_for("Curvature", model.parameters())

        def closure(critic, x, model=model, judge=judge):
            judge(critic, model(x)).backward()

        for step, x in enumerate(DATA[:8]):
            optimizer.step(partial(closure, critics[step >= 5 and dist.get_rank()], own_rows(x)))
        counts = [critic.num_batches_tracked.item() for critic in critics]
        assert counts == ([5, 3] if dist.get_rank() else [8, 0])


def a_backward_hook_counts_one_evaluation():
    """From the first step on one rank, and from between two rehearsals on the other."""
    for wrap in (DistributedDataParallel, sharded):
        model, count = wrap(network()), torch.zeros(())
        optimizer = optimizer_for("Curvature", model.parameters())

        def closure(x, counts, model=model, count=count):
            loss = model(x).sin().mean()
            if counts:
                loss.register_hook(lambda grad: grad * count.add_(1).sign())
            loss.backward()

        for step, x in enumerate(DATA[:8]):
            optimizer.step(partial(closure, own_rows(x), step >= 5 * dist.get_rank()))
        assert count == 8 - 5 * dist.get_rank()


def a_group_without_the_cpu_gets_its_sums_elsewhere():
    with (
        mock.patch.object(dist, "get_backend_config", return_value="meta:nccl"),
        mock.patch.object(dist, "all_reduce", side_effect=KeyError) as all_reduce,
        pytest.raises(KeyError),
    ):
        reduce_over(dist.group.WORLD, torch.ones(1))
    assert all_reduce.call_args.args[0].is_meta


def for_every_rule(*scenarios):
    return [partial(scenario, rule) for scenario in scenarios for rule in RULES]


def test_two_ranks(tmp_path):
    scenarios = for_every_rule(
        ddp,
        ddp_with_bucket_views_unused_parameters_and_no_sync,
        fsdp2_that_stays_gathered_with_measure,
        tensor_parallelism_beside_plain_parameters,
        sequence_parallelism_with_partial_gradients,
        resume_from_rank_0,
    )
    scenarios += [
        averaging_by_hand,
        clipping_in_jobs_that_are_unrelated,
        pipeline_stages_are_refused,
    ]
    scenarios += [one_ranks_next_batch_stops_every_rank, stateful_parts_count_one_evaluation]
    scenarios += [
        one_rank_swaps_a_module_in_compiled_code,
        a_backward_hook_counts_one_evaluation,
        a_group_without_the_cpu_gets_its_sums_elsewhere,
        partial(resume_through_accelerate, tmp_path),
    ]
    scenarios += [collectives_per_step, one_ranks_overflow_skips_every_rank, refusals]
    scenarios += [whole_checkpoints_load_into_shards, auto_lr_samples_shards_as_it_does_the_whole]
    on_ranks(2, [*scenarios, bfloat16_shards_keep_their_low_bits])


def test_four_ranks_then_a_resume_on_two(tmp_path):
    saves, resumes, narrow_saves, narrow_resumes = (
        [partial(action, folder=tmp_path, flatten=flatten) for flatten in (False, True)]
        for action in (save, resume, save_8_bits, resume_8_bits)
    )
    on_ranks(4, for_every_rule(fsdp2, hsdp, fsdp2_over_tensor_parallelism, *saves) + narrow_saves)
    on_ranks(2, for_every_rule(*resumes) + narrow_resumes)


def test_deepspeed_is_refused():
    """DeepSpeed's ZeRO marks the parameters, and puts its own partition in their place."""
    optimizer = acss.AdamW(params := list(network().parameters()), step_size=acss.Normalized())
    for param in params:
        param._hp_mapping = None
    optimizer.param_groups[0]["params"] = [torch.ones(9, requires_grad=True)]
    with pytest.raises(NotImplementedError, match="DeepSpeed"):
        optimizer.step()
