"""The update rules' state in every dtype, over long runs, and when users change things under it."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import acss
from acss_kernels import rule_options
from helpers import DTYPES, assert_same, handing_over, snapshot
from oracle import CASES, Oracle, wide

HALVES = DTYPES[2:]


def precise(optimizer, param):
    """A 16-bit weight with its low bits."""
    from acss_kernels.reference.codecs import join

    return join(param.detach(), optimizer.state[param]["low_bits"])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_each_rule_in_16_bits_moves_as_the_oracle_does(target, case, dtype):
    name, options = CASES[case]
    param = torch.randn(300).to(target.device, dtype)
    optimizer = getattr(acss, name)([param], step_size=None, backend=target.backend, **options)
    oracle, start = Oracle(name, [param], **options), wide(param)
    for _ in range(4 if target.is_emulated else 300):
        param.grad = (1 + 0.3 * torch.randn(300)).to(param)
        optimizer.step()
        oracle.step(lambda _: [wide(param.grad)])
    moved, right = wide(precise(optimizer, param)) - start, oracle.weights[0] - start
    assert np.linalg.norm(moved - right) < 0.02 * np.linalg.norm(right)


@pytest.mark.parametrize("dtype", HALVES)
def test_small_updates_add_up_beside_float32(target, dtype):
    steps = 20 if target.is_emulated else 1000
    params = [torch.ones(3, dtype=d, device=target.device) for d in (dtype, torch.float32)]
    optimizer = acss.SGD(params, lr=1e-4, step_size=None, backend=target.backend)
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    assert params[1].tolist() == pytest.approx([1 - steps * 1e-4] * 3, abs=1e-4)
    assert_same(params[0], params[1].to(dtype))
    assert sum(t.nbytes for t in optimizer.state[params[0]].values()) == 2 * 3


@pytest.mark.parametrize("value", [0.0, -2.5, 1e-6, torch.inf])
@pytest.mark.parametrize("dtype", HALVES)
def test_an_edit_from_outside_is_honoured(target, dtype, value):
    param = torch.linspace(1, 2, 40, dtype=dtype, device=target.device)
    optimizer = acss.SGD([param], lr=1.0, step_size=None, backend=target.backend)
    param.grad = torch.linspace(-0.01, 0.01, 40).to(param)
    optimizer.step()
    param.fill_(value).grad.zero_()
    optimizer.step()
    assert_same(param, torch.full_like(param, value))


@pytest.mark.parametrize("dtype", HALVES)
def test_slow_averages_move_in_16_bit_state(dtype):
    param = torch.zeros(4, dtype=dtype)
    optimizer = acss.Adam([param], step_size=None)
    for size in [1.0] * 2000 + [0.5] * 2000:
        param.grad = torch.full_like(param, size)
        optimizer.step()
    right = 0.25 + (1 - 0.999**2000 - 0.25) * 0.999**2000
    assert optimizer.state[param]["exp_avg_sq"].tolist() == pytest.approx([right] * 4, rel=0.03)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_stretched_probe_gives_the_ratio_of_a_short_one(target, dtype):
    param = torch.linspace(1, 2, 50).to(target.device, dtype)
    rule = acss.Curvature(1e9, probe_every=2)
    optimizer = acss.SGD([param], lr=1e-5, step_size=rule, backend=target.backend)
    for _ in range(4):
        optimizer.step(lambda: setattr(param, "grad", 4 * param))
        assert optimizer.stats.ratio.item() == pytest.approx(1 / 4e-5, rel=0.05)


def test_the_dither_goes_on_when_a_float32_count_stops(target):
    param = torch.zeros(4, dtype=torch.bfloat16, device=target.device)
    param.grad = torch.zeros_like(param)
    optimizer = acss.Adam([param], step_size=None, backend=target.backend)
    optimizer.step()
    state, steps = optimizer.state[param], 8 if target.is_emulated else 3000
    state["step"].fill_(2**24 - 2), state["exp_avg_sq"].fill_(1)
    counts = set()
    for _ in range(steps):
        optimizer.step()
        counts.add(state["step"].item())
    assert len(counts) == steps and min(counts) > 0.99 * 2**24
    assert state["exp_avg_sq"].tolist() == pytest.approx([0.999**steps] * 4, rel=0.1)


@pytest.mark.parametrize(
    ("weight", "grad"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float64),
        *((d, torch.float32) for d in HALVES),
    ],
    ids=str,
)
@pytest.mark.parametrize("rule", [None, acss.Clipped(1e-9)], ids=["plain", "clipped"])
def test_a_gradient_of_another_dtype(target, weight, grad, rule):
    param = torch.ones(5000, dtype=weight, device=target.device)
    param.grad_dtype = grad
    param.grad = torch.full_like(param, 2.0**20, dtype=grad)  # which float16 cannot hold
    acss.Adam([param], lr=0.5, eps=0, step_size=rule, backend=target.backend).step()
    assert param.tolist() == pytest.approx([0.5] * 5000)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", ["SGD", "NAG", "Adadelta", "Adam"])
def test_finite_gradients_never_make_a_weight_non_finite(target, case, dtype):
    name, options = CASES[case]
    largest = torch.finfo(dtype).max
    param = torch.tensor([-largest, 1, 0, largest], dtype=dtype, device=target.device)
    param.grad = torch.tensor([largest, -largest, 0, -largest], dtype=dtype, device=target.device)
    options = options | {"lr": 1e4} | ({"eps": 0} if name == "Adam" else {})
    optimizer = getattr(acss, name)([param], step_size=None, backend=target.backend, **options)
    for _ in range(2):
        optimizer.step()
    assert param.isfinite().all()


def test_without_a_rule_a_non_finite_gradient_gets_through_as_in_torch(target):
    param = torch.ones(2, device=target.device)
    param.grad = torch.tensor([math.nan, 1], device=target.device)
    acss.SGD([param], lr=1, step_size=None, backend=target.backend).step()
    assert_same(param.cpu(), torch.tensor([math.nan, 0]))


@pytest.mark.parametrize("scope", ["global", "tensor"])
def test_an_infinite_ratio_moves_nothing(target, scope):
    params = [torch.ones(2, device=target.device) for _ in range(2)]
    rule, ones = acss.Curvature(math.inf, normalize=False, scope=scope), torch.ones_like(params[0])
    optimizer = acss.SGD(params, 0.25, momentum=0.9, step_size=rule, backend=target.backend)
    optimizer.step(handing_over(optimizer, params, [ones, ones], [ones.clone(), ones.clone()]))
    assert [p.tolist() for p in params] == [[1, 1]] * 2 and optimizer.stats.skipped == 1
    if scope == "tensor":
        optimizer.step(handing_over(optimizer, params, [ones, ones], [ones.clone(), ones / 2]))
        assert [p.tolist() for p in params] == [[1, 1], [0.5, 0.5]]


def shrunk(view, size):
    view.untyped_storage().resize_(size)
    return view


@pytest.mark.parametrize("size", [0, 64])
@pytest.mark.parametrize("what", ["param", "grad", "state"])
def test_a_storage_that_was_freed_or_shrunk_is_refused(target, what, size):
    param, grad = (torch.ones(8000, device=target.device)[4000::2] for _ in range(2))
    param.grad = grad
    optimizer = acss.Adam([param], step_size=None, backend=target.backend)
    optimizer.step()
    shrunk({"param": param, "grad": grad, "state": optimizer.state[param]["exp_avg"]}[what], size)
    with pytest.raises(ValueError, match="freed or shrunk"):
        optimizer.step()


@pytest.mark.parametrize("what", ["lr", "sums", "grad_scale"])
def test_an_ops_freed_scalars_are_refused(what):
    given = {"lr": torch.ones(1), "sums": torch.ones(1, 3).double(), "grad_scale": torch.ones(1)}
    shrunk(given[what], 0)
    with pytest.raises(ValueError, match=f"{what} has been freed"):
        torch.ops.acss.update(
            [torch.ones(1)], [torch.ones(1)], [], [], "sgd", options=rule_options("sgd"), **given
        )


@pytest.mark.parametrize("change", ["load", "append"])
def test_a_held_curvature_of_another_length_is_measured_again(change):
    params = [torch.full((3,), 10.0, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    rule = acss.Curvature(probe_every=5, scope="tensor" if change == "append" else "global")
    optimizer = acss.SGD(params[:2], lr=0.005, step_size=rule)

    def closure():
        sum(50 * param.square().sum() for param in optimizer.param_groups[0]["params"]).backward()

    optimizer.step(closure)
    if change == "append":
        optimizer.param_groups[0]["params"].append(params[2])
    else:
        saved = optimizer.state_dict()
        optimizer = acss.SGD(params[:2], step_size=acss.Curvature(probe_every=5, scope="tensor"))
        optimizer.load_state_dict(saved)
    for _ in range(7):
        optimizer.step(closure)
        assert optimizer.stats.ratio.item() == pytest.approx(2)


def test_replaced_parameters_and_their_state_are_let_go():
    param, gone = torch.ones(10, requires_grad=True), []
    optimizer = acss.SGD([param], momentum=0.9)
    for _ in range(4):
        optimizer.step(lambda param=param: param.square().sum().backward())
        buffer = optimizer.state.pop(param)["momentum_buffer"]
        gone += [weakref.ref(param), weakref.ref(buffer.untyped_storage())]
        param = optimizer.param_groups[0]["params"][0] = torch.ones(10, requires_grad=True)
    optimizer.step(lambda: param.square().sum().backward())
    del buffer
    gc.collect()
    assert not any(reference() is not None for reference in gone)


SPARSE_RULES = [
    None,
    acss.Clipped(0.5),
    acss.Curvature(1e3, scope="tensor"),
    acss.Curvature(1e3, 2),
]


@pytest.mark.parametrize(
    ("name", "options", "rule"),
    [
        *(
            (n, o, rule)
            for n, o in (("SGD", {}), CASES["NAG"], CASES["Adagrad"])
            for rule in SPARSE_RULES
        ),
        ("SGD", {"weight_decay": 0.1}, acss.Curvature(1e3)),
        ("SGD", {}, acss.Polyak()),
        ("SGD", {}, acss.StronglyAdapted(rtol=1e-11)),
    ],
    ids=str,
)
def test_sparse_steps_touch_only_their_rows(name, options, rule):
    table = nn.Embedding(5000, 2, sparse=True, dtype=torch.float64)
    dense = torch.ones(2, dtype=torch.float64, requires_grad=True)
    params, rows = [table.weight, dense], torch.tensor([])
    optimizer = getattr(acss, name)(params, step_size=rule, **options)
    oracle = Oracle(name, params, rule, **options)

    def loss_at(weights, look_up):
        return (look_up(rows, weights[0]) * weights[1]).square().sum() / 4

    def closure():
        optimizer.zero_grad()
        (loss := loss_at(params, lambda rows, _: table(rows))).backward()
        return loss

    def evaluate(weights):
        weights = [torch.tensor(weight, requires_grad=True) for weight in weights]
        loss = loss_at(weights, nn.functional.embedding)
        return loss.item(), [wide(grad) for grad in torch.autograd.grad(loss, weights)]

    for step in range(4):
        rows = torch.tensor([7, 7, 4000 - step, step])
        oracle.step(lambda weights: evaluate(weights)[1], lambda weights: evaluate(weights)[0])
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step(closure)
    oracle.assert_matches(params, 1e-8)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert (
        largest < table.weight.nbytes / 8 or options.get("weight_decay") or rule == SPARSE_RULES[3]
    )


def test_a_probe_that_touches_other_rows():
    param = torch.ones(9, 1, dtype=torch.float64)
    pair = [
        torch.sparse_coo_tensor([rows], torch.ones(2, 1).double(), (9, 1), check_invariants=True)
        for rows in ([1, 2], [2, 5])
    ]
    optimizer = acss.SGD([param], lr=0.5, step_size=acss.Curvature(normalize=False))
    optimizer.step(handing_over(optimizer, [param], pair[:1], pair[1:]))
    assert param.flatten().tolist() == [1, 0.5, 0.5, 1, 1, 1, 1, 1, 1]  # ‖g − g′‖ = ‖g‖


def test_a_refused_step_makes_no_state():
    params = [torch.ones(2), torch.ones(2, dtype=torch.int32)]
    optimizer = acss.Adam(params, step_size=None)
    before = snapshot(optimizer)
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(TypeError, match=r"params\[1\] has dtype"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_repr_names_the_rule_and_the_backend():
    text = repr(acss.AdamW([torch.ones(1)], step_size=acss.Clipped(2.0)))
    assert "Clipped(max_norm=2.0)" in text and "backend: cpu on cpu" in text and "betas" in text
    assert acss.__version__.count(".") == 2
