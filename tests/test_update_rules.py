"""Each update rule and each Curvature option, against the oracle and against torch.optim."""

import copy
import inspect
import pickle

import pytest
import torch

import acss
from helpers import assert_same, batches, closure_of, loss_of, network, objective, snapshot
from oracle import CASES, Oracle

NAMES = sorted({name for name, _ in CASES.values()})
UNCAPPED = acss.Curvature(r_max=1e4)


def run_beside_oracle(target, case, step_size, steps=3, schedule=None, measured=False):
    name, options = CASES[case]
    model = network().to(target.device)
    params = list(model.parameters())
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.004}]
    optimizer = getattr(acss, name)(groups, step_size=step_size, backend=target.backend, **options)
    oracle = Oracle(name, params[:2], step_size, **options)
    oracle.add(params[2:], lr=0.004)
    scheduler = schedule and schedule(optimizer)
    for seed, x in enumerate(batches(steps, device=target.device)):
        for index, own in enumerate(oracle.options):
            own.update(optimizer.param_groups[index >= 2])
        oracle.step(*objective(model, lambda model, x=x: loss_of(model, x), seed))
        torch.manual_seed(seed)
        optimizer.zero_grad()
        if measured:
            acss.measure(optimizer, closure_of(model, x))
        optimizer.step(None if measured else closure_of(model, x))
        if scheduler:
            scheduler.step()
    oracle.assert_matches(params, 1e-9)
    return optimizer, oracle


@pytest.mark.parametrize("case", CASES)
def test_rule_with_curvature(target, case):
    optimizer, oracle = run_beside_oracle(target, case, UNCAPPED)
    assert optimizer.stats.ratio.item() == pytest.approx(oracle.ratios[-1])
    assert optimizer.stats.capped == 0


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize(
    "step_size",
    [
        acss.Curvature(r_max=2),
        acss.Curvature(r_max=1e4, normalize=False),
        acss.Curvature(r_max=1e4, scope="tensor"),
        acss.Curvature(r_max=1e4, probe_every=3),
        acss.Curvature(r_max=50, probe_every=2, scope="tensor", normalize=False),
        acss.Normalized(),
        acss.Clipped(0.1),
        None,
    ],
    ids=str,
)
def test_step_size_under_one_cycle(target, step_size, measured):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=8)

    run_beside_oracle(target, "AdamW", step_size, 4, schedule, measured)


def test_stats_are_a_snapshot(target):
    optimizer, _ = run_beside_oracle(target, "SGD", acss.Curvature(r_max=0.5))
    stats = optimizer.stats
    grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
    assert stats.grad_norm.item() == pytest.approx(torch.nn.utils.get_total_norm(grads).item())
    assert (stats.ratio, stats.lr, stats.capped, stats.skipped) == (0.5, 0.05, 3, 0)
    optimizer.step(lambda: optimizer.param_groups[0]["params"][0].square().sum().backward())
    assert (stats.capped, optimizer.stats.capped) == (3, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("name", NAMES)
def test_plain_rule_on_pytorchs_own_inputs(target, name, dtype):
    pytest.importorskip("expecttest")  # which PyTorch's test helpers import
    from torch.testing._internal.common_optimizers import optim_db

    (info,) = [info for info in optim_db if info.optim_cls.__name__ == name]
    inputs = info.optim_inputs_func(device=target.device, dtype=dtype)
    assert len(inputs) >= 4
    for case in inputs:
        ours = [torch.randn(3, 4, dtype=dtype, device=target.device)]
        theirs = copy.deepcopy(ours)
        fused = getattr(acss, name)(ours, step_size=None, backend=target.backend, **case.kwargs)
        stock = info.optim_cls(theirs, **case.kwargs)
        for _ in range(3):
            ours[0].grad = torch.randn_like(ours[0])
            theirs[0].grad = ours[0].grad.clone()
            fused.step()
            stock.step()
        close = {"check_device": False, "check_dtype": False, "rtol": 1e-5, "atol": 1e-6}
        torch.testing.assert_close(ours, theirs, **close)
        torch.testing.assert_close(fused.state[ours[0]], stock.state[theirs[0]], **close)
        assert fused.param_groups[0].keys() == stock.param_groups[0].keys()


@pytest.mark.parametrize("name", NAMES)
def test_arguments_are_the_namesakes(name):
    ours, theirs = getattr(acss, name), getattr(torch.optim, name)
    expected = [
        *inspect.signature(theirs).parameters,
        "step_size",
        "state_dtype",
        "backend",
        "restore",
    ]
    assert list(inspect.signature(ours).parameters) == expected
    params = [torch.ones(2)]
    assert ours(params).defaults == theirs(params).defaults
    assert ours(params).step_size == acss.Curvature(10.0, 1, True, "global")
    with pytest.raises(ValueError, match="differentiable"):
        ours(params, differentiable=True)
    with pytest.raises(ValueError, match="learning rate"):
        ours(params, lr=-1)


@pytest.mark.parametrize("case", CASES)
def test_state_is_the_namesakes_size(case):
    name, options = CASES[case]
    model, sizes = network(), []
    for module in (torch.optim, acss):
        optimizer = getattr(module, name)(model.parameters(), **options)
        optimizer.step(closure_of(model, batches(1)[0]))
        state = [t for entry in optimizer.state.values() for t in entry.values()]
        pickled = len(pickle.dumps(optimizer.state_dict()["state"]))
        sizes.append((sum(tensor.numel() for tensor in state), pickled))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_step_hooks_run_once_per_step():
    model, calls = network(), []
    optimizer = acss.AdamW(model.parameters(), fused=True)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.step(closure_of(model, batches(1)[0]))
    assert calls == ["before", "after"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("case", ["HeavyBall", "NAdam"])
def test_a_copy_continues_alike_and_apart(duplicate, case):
    name, options = CASES[case]
    model, x = network(dropout=0), batches(1)[0]
    optimizer = getattr(acss, name)(model.parameters(), step_size=acss.Curvature(1e3, 3), **options)
    optimizer.step(closure_of(model, x))
    other_model, other = duplicate((model, optimizer))
    for _ in range(3):
        optimizer.step(closure_of(model, x))
    for _ in range(3):
        other.step(closure_of(other_model, x))
    assert_same(snapshot(other), snapshot(optimizer))


def test_a_parameter_in_two_groups_is_refused():
    groups = [{"params": [torch.ones(1)]} for _ in range(3)]
    with pytest.raises(ValueError, match="more than one"):
        acss.SGD([*groups, dict(groups[1])])
    optimizer = acss.SGD(groups)
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group(dict(groups[2]))
    assert len(optimizer.param_groups) == 3
