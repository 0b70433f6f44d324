"""`state_dtype`, against the float64 oracle."""

import copy
import io
import math
from functools import partial

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch

import acss
import acss_kernels
from acss_kernels.reference import blocks
from helpers import DTYPES, assert_same, handing_over, snapshot
from oracle import CASES, Oracle, norm, wide

INT8, BF16, F32 = torch.int8, torch.bfloat16, torch.float32
NARROW = pytest.mark.parametrize("state_dtype", [BF16, INT8], ids=str)
CODABLE = [case for case in CASES if case not in ("AMSGrad", "RMSPropMomentum")]
# Whole blocks, rows with a tail, rows too short for blocks of their own, and too few elements.
SHAPES = [(66, 64), (41, 101), (1400, 3), (7,)]


def make(case, params, state_dtype, **options):
    name, own = CASES[case]
    defaults = {"step_size": None, "state_dtype": state_dtype}
    return getattr(acss, name)(params, **own | defaults | options)


def gradients(params, step):
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(p.shape, generator=generator).add(0.3).to(p) for p in params]


def run(optimizer, params, steps, first=0):
    for step in range(first, first + steps):
        optimizer.step(handing_over(optimizer, params, gradients(params, step)))


def error_of(case, params, state_dtype, steps, rule=None, backend=None):
    """How far the weights end from the oracle's, as a share of the way that they have gone."""
    name, own = CASES[case]
    oracle, start = Oracle(name, params, rule, **own), [wide(p) for p in params]
    optimizer = make(case, params, state_dtype, step_size=rule, backend=backend)
    for step in range(steps):
        oracle.step(lambda _, step=step: [wide(g) for g in gradients(params, step)])
    run(optimizer, params, steps)
    ends = list(zip(params, oracle.weights, start, strict=True))
    return max(norm([wide(p) - right]) / norm([right - w]) for p, right, w in ends[:3]), optimizer


def fresh(dtype=F32, device="cpu", shapes=SHAPES):
    torch.manual_seed(0)
    return [(torch.randn(shape) / 50).to(device, dtype) for shape in shapes]


def state_bytes(optimizer):
    return sum(t.nbytes for entry in optimizer.state.values() for t in entry.values())


@NARROW
@pytest.mark.parametrize("case", CODABLE)
def test_every_update_rule_follows_the_oracle(case, state_dtype):
    assert error_of(case, fresh(), state_dtype, 30)[0] < (0.04 if state_dtype == INT8 else 0.01)


@pytest.mark.parametrize("state_dtype", [F32, BF16, INT8], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_pair_of_dtypes_on_every_backend(dtype, state_dtype, target):
    params = fresh(dtype, target.device, SHAPES[: 2 if target.is_emulated else 4])
    error, optimizer = error_of("AdamW", params, state_dtype, 3, backend=target.backend)
    assert error < 0.04
    entry = optimizer.state[params[1]]
    assert entry["exp_avg_codes" if state_dtype == INT8 else "exp_avg"].dtype == state_dtype
    assert ("low_byte" in entry) == (state_dtype == INT8 and dtype.itemsize == 2)


@pytest.mark.parametrize("case", ["SGD", "NAG", "Adagrad", "RMSProp", "Adadelta", "NAdam"])
def test_backends_write_the_same_codes(case, target):
    ends = []
    for backend, device in (("cpu", "cpu"), target):
        params = fresh(BF16, device, [(70, 67), (4099,)])
        optimizer = make(case, params, INT8, backend=backend, step_size=acss.SharpnessAware())
        run(optimizer, params, 2)
        ends.append([t.cpu() for p in params for t in (p, *optimizer.state[p].values())])
    # A last bit of the arithmetic can tip a rounding.
    assert all((a != b).float().mean() < 0.02 for a, b in zip(*ends, strict=True))


@NARROW
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_16_bit_weights_with_float32_gradients(dtype, state_dtype):
    ends = []
    for own in (F32, state_dtype):
        (param,) = fresh(dtype, shapes=SHAPES[:1])
        start, param.grad_dtype = param.float(), F32
        optimizer = make("AdamW", [param], own)
        for step in range(10):
            (param.grad,) = gradients([start], step)
            optimizer.step()
        ends.append(param.float() - start)
    assert 0 < (ends[0] - ends[1]).norm() < 0.04 * ends[0].norm()


@pytest.mark.parametrize(
    "rule", [acss.Curvature(), acss.Clipped(1.0), acss.SharpnessAware(), acss.Normalized()], ids=str
)
def test_with_a_step_size_rule(rule):
    assert error_of("AdamW", fresh(), INT8, 10, rule)[0] < 0.04


def test_bytes_for_each_parameter():
    shapes = [(512, 768), (300, 33), (2000, 8), (64, 32, 3, 3), (50_001,), (768,)]
    for dtype, most in ((F32, 2.1), (BF16, 3.1)):
        params = fresh(dtype, shapes=shapes)
        run(optimizer := make("AdamW", params, INT8), params, 1)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        count = sum(param.numel() for param in params)
        assert state_bytes(optimizer) < most * count and file.tell() < (most + 0.05) * count


def test_each_group_has_its_own_and_may_change_it():
    params = fresh(shapes=[(64, 64)] * 3)
    groups = [{"params": [p], "state_dtype": t} for p, t in zip(params, (None, BF16), strict=False)]
    optimizer = make("AdamW", [*groups, {"params": params[2:]}], INT8)
    reference = make("AdamW", twins := copy.deepcopy(params), None)

    def sizes():
        return [sum(t.nbytes for t in optimizer.state[p].values()) // 4096 for p in params]

    for first, expected in enumerate(([8, 4, 2], [4, 2, 8], [2, 8, 4])):
        run(optimizer, params, 5, 5 * first)
        assert sizes() == expected
        dtypes = [group["state_dtype"] for group in optimizer.param_groups]
        for group, dtype in zip(optimizer.param_groups, dtypes[1:] + dtypes[:1], strict=True):
            group["state_dtype"] = dtype
    run(reference, twins, 15)
    torch.testing.assert_close(params, twins, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("case", "state_dtype", "name"),
    [
        ("AMSGrad", INT8, "amsgrad"),
        ("RMSPropMomentum", INT8, "centered"),
        ("RMSPropMomentum", BF16, "centered"),
        ("AdamW", torch.float16, "state_dtype must be"),
        ("AdamW", "int8", "state_dtype must be"),
    ],
)
def test_what_cannot_be_accurate_is_refused_by_name(case, state_dtype, name):
    with pytest.raises(ValueError, match=name):
        make(case, fresh(), state_dtype)
    run(optimizer := make(case, params := fresh(), None), params, 1)
    before, optimizer.param_groups[0]["state_dtype"] = snapshot(optimizer), state_dtype
    with pytest.raises(ValueError, match=name):
        run(optimizer, params, 1)
    assert_same(snapshot(optimizer), before)


@NARROW
def test_complex_weights_keep_complex64_state(state_dtype):
    error, optimizer = error_of("AdamW", params := fresh(torch.complex128), state_dtype, 3)
    assert error < 1e-6 and optimizer.state[params[0]]["exp_avg"].dtype == torch.complex64


def steps_of(grads, state_dtype, name="Adam", **options):
    """The move of each step, at lr = 1."""
    param, moves = torch.zeros(64, 64), []
    optimizer = getattr(acss, name)(
        [param], 1.0, step_size=None, state_dtype=state_dtype, **options
    )
    for param.grad in grads:
        param.zero_()
        optimizer.step()
        moves.append(-param)
    return torch.stack(moves)


@NARROW
@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
@pytest.mark.parametrize(("spread", "noise"), [(0.2, 0), (1, 1)])
def test_slow_averages_follow_the_gradient_down_and_up(spread, noise, name, state_dtype):
    """Gradients that differ a hundredfold within a block leave each of them fewer digits."""
    sizes = (spread * torch.randn(64, 64)).exp()
    levels = [1.0] * 500 + [0.1] * 4000 + [0.2] * 1500
    grads = [level * sizes * (1 + noise * torch.randn(64, 64)) for level in levels]
    right, found = (steps_of(grads, t, name).view(12, 500, -1).mean(1) for t in (None, state_dtype))
    assert ((found / right).mean(1) - 1).abs().max() < (0.06 if spread == 1 else 0.02)
    assert (found / right).std(1).max() < 0.12


@pytest.mark.parametrize("spike", [1e2, 1e4, 1e8, 1e15, 1e30])
@pytest.mark.parametrize("noise", [0, 1])
def test_one_huge_gradient_never_blows_up_its_neighbours_steps(spike, noise):
    grads = 1e-3 * (1 + noise * torch.randn(700, 64, 64))
    grads[50, :, 0] *= spike
    right, found = (steps_of(grads, dtype)[:, :, 1:] for dtype in (None, INT8))
    assert found.abs().max() < 1.6 * right.abs().max()
    if spike <= 1e8:  # beyond about 1e10 they are held back
        assert found[-50:].mean().item() == pytest.approx(right[-50:].mean().item(), rel=0.05)


@pytest.mark.parametrize("width", [4, 64])
def test_rarely_touched_rows_beside_busy_ones(width):
    grads = torch.randn(1500, 4096 // width, width)
    grads[:, ::2] *= 1e-4 * (torch.rand(1500, 2048 // width, 1) < 0.003)
    right, found = (steps_of(grads.view(-1, 64, 64), dtype) for dtype in (None, INT8))
    assert found.abs().max() < 1.5 * right.abs().max()
    assert (found - right).norm() < 0.25 * right.norm()
    assert not found[right == 0].abs().max() > 1e-20


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_the_gradients_scale_does_not_matter(scale):
    grads = torch.randn(20, 64, 64)
    right, found = steps_of(grads, None, eps=0), steps_of(scale * grads, INT8, eps=0)
    assert (found - right).norm() < 0.06 * right.norm()


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("start", [1.0, -1.0, 2.0**-16])
def test_updates_far_below_a_low_byte_add_up(dtype, start):
    param = torch.full((4096,), start, dtype=dtype)
    lr = abs(start) * (2e-6 if start != 2.0**-16 or dtype == BF16 else 1e-5)
    optimizer, param.grad = make("SGD", [param], INT8, lr=lr), -torch.ones_like(param)
    for _ in range(20_000):
        optimizer.step()
    assert param[0].item() == pytest.approx(start + 20_000 * lr, rel=0.005)
    assert optimizer.state[param]["low_byte"].dtype == INT8


@hypothesis.given(
    st.integers(-30, 30), st.floats(0, 8), st.floats(0, 0.9), st.booleans(), st.integers(1, 150)
)
def test_a_code_is_near_its_value_and_unbiased(exponent, spread, zeros, is_square, length):
    generator = torch.Generator().manual_seed(length)
    normal, uniform = (f(3, length, generator=generator) for f in (torch.randn, torch.rand))
    values = (
        10.0**exponent * 2 ** (2 * spread * (uniform - 0.5)) * (normal.sign() ** (1 + is_square))
    )
    values *= torch.rand(3, length, generator=generator) >= zeros

    def through(dither):
        coded = blocks.encode(values, 3, is_square, (0, 1), dither)
        return blocks.decode(*coded, is_square, (0, 1))

    results = torch.stack([through(dither) for dither in range(1024, 65536, 2048)])
    assert ((results - values).abs() <= values.abs() / 2).all()
    torch.testing.assert_close(results.mean(0), values, rtol=0.01, atol=0)


@pytest.mark.parametrize("isa", acss_kernels.native.extension.supported_isas())
def test_results_repeat_on_any_thread_count_and_instruction_set(isa):
    extension, ends = acss_kernels.native.extension, []
    before = extension.current_isa(), torch.get_num_threads()
    try:
        for own, threads in ((before[0], 1), (isa, 3)):
            extension.select_isa(own)
            torch.set_num_threads(threads)
            params = [p for t in DTYPES for p in fresh(t, shapes=[(333, 257), (70_001,)])]
            run(optimizer := make("AdamW", params, INT8), params, 3)
            ends.append(snapshot(optimizer))
    finally:
        extension.select_isa(before[0])
        torch.set_num_threads(before[1])
    assert_same(*ends)


def test_a_skipped_step_keeps_every_bit():
    optimizer = make("AdamW", params := fresh(BF16), INT8, step_size=acss.Curvature())
    run(optimizer, params, 2)
    before, grads = snapshot(optimizer), gradients(params, 0)
    grads[1][3, 3] = math.inf
    optimizer.step(handing_over(optimizer, params, grads))
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("case", ["NAG", "Adagrad"])
@pytest.mark.parametrize("width", [2, 8, 100])
def test_sparse_gradients(case, width):
    ends = []
    for state_dtype, is_sparse in ((None, False), (INT8, True)):
        (param,) = fresh(shapes=[(3000, width)])
        start, optimizer = param.clone(), make(case, [param], state_dtype)
        for step in range(8):
            grad = gradients([param], step)[0] * (torch.rand(3000, 1) < 0.2)
            param.grad = grad.to_sparse(1) if is_sparse else grad
            optimizer.step()
        ends.append(param - start)
    assert 0 < (ends[0] - ends[1]).norm() < 0.04 * ends[0].norm()


def saved_and_loaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@NARROW
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("case", CODABLE)
def test_resuming_is_bit_for_bit(case, dtype, state_dtype):
    run(first := make(case, params := fresh(dtype), state_dtype), params, 3)
    second = make(case, twins := copy.deepcopy(params), state_dtype)
    second.load_state_dict(saved_and_loaded(first))
    run(first, params, 3, 3)
    run(second, twins, 3, 3)
    assert_same(snapshot(first), snapshot(second))


@pytest.mark.parametrize("case", ["AdamW", "NAG", "SGD"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("after", [None, F32, BF16, INT8], ids=str)
@pytest.mark.parametrize("before", [None, F32, INT8], ids=str)
def test_loading_converts_to_the_optimizers_own_dtype(before, after, dtype, case):
    run(first := make(case, params := fresh(dtype), before), params, 10)
    start, second = copy.deepcopy(params), make(case, twins := copy.deepcopy(params), after)
    second.load_state_dict(saved_and_loaded(first))
    assert second.param_groups[0].get("state_dtype") == after
    run(unloaded := make(case, others := fresh(dtype), after), others, 1)
    run(first, params, 5, 10)
    run(second, twins, 5, 10)
    assert state_bytes(second) == state_bytes(unloaded)
    for param, twin, w in zip(params, twins, start, strict=True):
        assert np.linalg.norm(wide(param - twin)) < 0.05 * np.linalg.norm(wide(param - w))


@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_codes_follow_a_change_of_memory_format(in_checkpoint):
    shapes = [(16, 32, 3, 3)]
    run(right := make("AdamW", twins := fresh(shapes=shapes), None), twins, 10)
    run(optimizer := make("AdamW", params := fresh(shapes=shapes), INT8), params, 5)
    params[0].data = params[0].to(memory_format=torch.channels_last)
    if in_checkpoint:  # as a distributed checkpoint does, it keeps the values but not the strides
        entry = (saved := saved_and_loaded(optimizer))["state"][0]
        for key in ("exp_avg_codes", "exp_avg_sq_codes"):
            entry[key] = entry[key].to(memory_format=torch.channels_last)
        optimizer.load_state_dict(saved)
    run(optimizer, params, 5, 5)
    assert (params[0] - twins[0]).norm() < 0.04 * (twins[0] - fresh(shapes=shapes)[0]).norm()
    assert state_bytes(optimizer) < state_bytes(right) / 3


@pytest.mark.parametrize("damage", ["scales", "block_order", "exp_avg_sq_codes", "shape", "dtype"])
def test_damaged_codes_are_refused(damage):
    run(optimizer := make("AdamW", params := fresh(), INT8), params, 1)
    before, entry = snapshot(optimizer), (saved := saved_and_loaded(optimizer))["state"][0]
    if damage == "shape":
        entry["scales"] = entry["scales"][1:]
    elif damage == "dtype":
        entry["exp_avg_codes"] = entry["exp_avg_codes"].float()
    else:
        del entry[damage]
    with pytest.raises(ValueError, match=r"scales|lacks"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_torch_optim_cannot_mistake_codes_for_values():
    run(optimizer := make("AdamW", params := fresh(), INT8), params, 1)
    (stock := torch.optim.AdamW(params)).load_state_dict(optimizer.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        stock.step()


@NARROW
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("case", "rule"), [("NAdam", "nadam"), ("NAG", "sgd"), ("SGD", "sgd")])
def test_the_ops_give_the_optimizers_bits(case, rule, dtype, state_dtype):
    run(make(case, params := fresh(dtype), state_dtype), params, 3)
    twins, options = fresh(dtype), dict(CASES[case][1])
    update = partial(torch.ops.acss.update, lr=torch.tensor(options.pop("lr"), dtype=torch.float64))
    state = acss_kernels.new_state(rule, twins, state_dtype=state_dtype, **options)
    values = acss_kernels.rule_options(rule, **options)
    for step in range(3):
        update(twins, gradients(twins, step), state, [], rule, options=values)
    assert_same(params, twins)


def test_the_ops_refuse_codes_without_their_scales():
    params, options = fresh(shapes=SHAPES[:1]), acss_kernels.rule_options("sgd", momentum=0.9)
    state = acss_kernels.new_state("sgd", params, momentum=0.9, state_dtype=INT8)
    update = partial(torch.ops.acss.update, params, gradients(params, 0))
    with pytest.raises(TypeError, match=r"dtype torch\.int8"):
        update(state[:2], [], "sgd", torch.tensor(0.1), options)
    with pytest.raises(ValueError, match="scales"):
        update([*state[:2], state[2][1:], state[3]], [], "sgd", torch.tensor(0.1), options)
    assert_same(params, fresh(shapes=SHAPES[:1]))
