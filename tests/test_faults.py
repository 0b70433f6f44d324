"""Small inputs that break fused optimizers. Unless stated, p = 1, g = 1 and lr = 0.5 give 0.5."""

import math

import pytest
import torch
from torch import nn

import acss
from acss_kernels import rule_options
from acss_kernels.native import extension
from helpers import DTYPES, assert_same, handing_over, snapshot
from oracle import CASES, Oracle, wide

# With r_max = 1 and no normalising, a probing step is the plain one.
PROBING = acss.Curvature(r_max=1, normalize=False)


@pytest.fixture(params=[None, PROBING], ids=["plain", "probing"])
def step_size(request):
    return request.param


@pytest.fixture
def ones(target):
    return lambda *shape, **options: torch.ones(shape, device=target.device, **options)


@pytest.fixture
def descend(target, step_size):
    def run(params, grads=None, optimizer=None):
        grads = [torch.ones_like(param) for param in params] if grads is None else grads
        optimizer = optimizer or acss.SGD(
            params, lr=0.5, step_size=step_size, backend=target.backend
        )
        halves = [None if grad is None else grad / 2 for grad in grads]
        optimizer.step(handing_over(optimizer, params, grads, halves))
        return optimizer

    return run


def all_are(value, *tensors):
    return all(bool((tensor == value).all()) for tensor in tensors)


def norm_of(target, grad):
    return torch.ops.acss.sums([grad], [], target.backend)[-1, 0].sqrt().item()


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(target, ones):
    if target.is_emulated or target.backend == "reference":
        pytest.skip("too slow in emulation, and too large for the reference's temporaries")
    param, grad = (ones(2**31 + 1, dtype=torch.bfloat16) for _ in range(2))
    param.grad = grad
    acss.SGD([param], lr=0.5, step_size=None, backend=target.backend).step()
    assert all_are(0.5, param[:4], param[2**30 - 4 : 2**30 + 4], param[-4:])
    grad.zero_()[-1] = 3
    assert norm_of(target, grad) == 3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_vector_tails(target, descend, ones, dtype):
    short = [0, 1, 3, 7, 8, 9, 130] if target.is_emulated else range(131)
    sizes = [*short, *(edge + step for edge in (4096, 8192, 16384) for step in (-1, 0, 1))]
    buffers = [ones(size + 128, dtype=dtype) for size in sizes]
    descend([buffer[64:-64] for buffer in buffers])
    for buffer in buffers:
        assert all_are(0.5, buffer[64:-64]) and all_are(1, buffer[:64], buffer[-64:])


def test_empty_tensors(target, descend, ones):
    count = 4 if target.is_emulated else 60
    for position in range(count):
        params = [ones(0 if index == position else index + 1) for index in range(count)]
        descend(params)
        assert all_are(0.5, *params)
        sums = torch.ops.acss.sums(params, [], target.backend)
        assert sums[:-1, 0].tolist() == [param.numel() / 4 for param in params]
    assert descend([ones(0), ones(3, 0)]).stats.skipped == 0
    descend([param := ones(3)], [None])
    assert all_are(1, param)


def test_strides(target, step_size, ones):
    buffer, like = ones(40), {"device": target.device}
    params = [ones(3, 5), buffer[::2], ones(2, 3, 4, 5).to(memory_format=torch.channels_last)]
    grads = [
        torch.randn(5, 3, **like).t(),
        torch.randn(20, **like),
        torch.randn(2, 3, 4, 5, **like),
    ]
    params.append(ones(4, 2))
    grads.append(torch.randn(2, **like).expand(4, 2))
    optimizer = acss.Adam(params, eps=0.5, step_size=step_size, backend=target.backend)
    oracle = Oracle("Adam", params, eps=0.5)
    for _ in range(2):
        optimizer.step(handing_over(optimizer, params, grads))
        oracle.step(lambda _: list(map(wide, grads)))
    oracle.assert_matches(params, 1e-6)
    assert all_are(1, buffer[1::2])


def test_harmless_strides_stay_on_the_fast_path(target, descend, ones, monkeypatch):
    if target.backend != "reference":
        monkeypatch.delattr("acss_kernels.staging.Copy")
    descend([param := ones(2, 1, 100)], [ones(200).as_strided((2, 1, 100), (100, 1, 1))])
    assert all_are(0.5, param)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shifted", range(5))
def test_alignment(target, ones, shifted, dtype):
    operands = [ones(5000, dtype=dtype)[int(i == shifted) :][:4500] for i in range(5)]
    param, grad, probe_grad, saved, momentum = ([operand] for operand in operands)
    lr, state = torch.tensor(0.25), [ones(), *momentum]
    torch.ops.acss.probe(param, grad, saved, lr, backend=target.backend)
    options = rule_options("sgd", momentum=1)
    torch.ops.acss.step(
        param,
        grad,
        probe_grad,
        state,
        saved,
        "sgd",
        lr,
        options,
        1.0,
        False,
        backend=target.backend,
    )
    assert all_are(0.5, *param) and all_are(2, *momentum)


@pytest.mark.parametrize("target", ["cpu", "reference"], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_that_start_at_an_odd_byte(descend, dtype):
    """As from_pretrained's can, when they are mapped from a file."""
    size = 2**21 + 3  # enough for streaming stores
    param = torch.frombuffer(bytearray(8 * size + 1), dtype=dtype, count=size, offset=1).fill_(1)
    descend([param])
    assert all_are(0.5, param)


def test_negated_and_conjugated_views(descend, ones):
    params = [ones(1), ones(3), ones(2, dtype=torch.complex64)]
    minus_i = [ones(n, dtype=torch.complex64) * -1j for n in (1, 3, 2)]
    descend(params, [minus_i[0].conj().imag, minus_i[1].conj().imag, minus_i[2].conj()])
    assert all_are(0.5, *params[:2]) and all_are(1 - 0.5j, params[2])


def test_step_counts_are_per_parameter(target, descend, step_size, ones):
    params = [ones(3), ones(3, dtype=torch.float64), ones(3), ones()]
    optimizer = acss.Adam(params, lr=0.1, step_size=step_size, backend=target.backend)
    oracle = Oracle("Adam", params, lr=0.1)
    for present in ([1, 1, 0, 1], [1, 0, 0, 1], [1, 1, 1, 0]):
        grads = [
            torch.randn_like(p) if there else None for p, there in zip(params, present, strict=True)
        ]
        descend(params, grads, optimizer)
        oracle.step(lambda _, grads=grads: [None if g is None else wide(g) for g in grads])
    oracle.assert_matches(params, 1e-6)
    assert [optimizer.state[param]["step"].item() for param in params] == [3, 2, 1, 2]


@pytest.mark.parametrize("dampening", [0, 0.5])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_skipped_first_step(target, ones, dampening, scaled):
    param, scaler = ones(2, requires_grad=True), torch.amp.GradScaler(target.device, enabled=scaled)
    options = {"momentum": 0.9, "dampening": dampening, "backend": target.backend}
    optimizer = acss.SGD([param], lr=0.1, step_size=PROBING, **options)
    for slope in (math.inf, 1.0):
        acss.measure(
            optimizer, lambda slope=slope: scaler.scale((slope * param).sum()).backward(), scaler
        )
        scaler.step(optimizer)
        scaler.update()
        assert bool(optimizer.state_dict()["state"]) == (slope == 1)
    assert param.tolist() == pytest.approx([0.9, 0.9]) and optimizer.stats.skipped == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("where", [0, 1], ids=["g", "probe"])
def test_a_non_finite_gradient_changes_nothing(target, ones, bad, where):
    params = [ones(5), ones(9000, dtype=torch.float64), ones(3, dtype=torch.bfloat16)]
    optimizer = acss.NAdam(params, backend=target.backend)
    pair = [[torch.randn_like(param) for param in params] for _ in range(2)]
    optimizer.step(handing_over(optimizer, params, *pair))
    before = snapshot(optimizer)
    pair[where][1][-1] = bad
    optimizer.step(handing_over(optimizer, params, *pair))
    assert_same(snapshot(optimizer), before)
    assert optimizer.stats.skipped == 1


def test_tables_do_not_go_stale(descend, ones):
    first, frozen, added = ones(4), ones(4), ones(4)
    optimizer = descend([first, frozen], [ones(4), None])
    old, first.data = first.data, ones(4)
    optimizer.add_param_group({"params": [added]})
    descend([first, frozen, added], optimizer=optimizer)
    assert all_are(0.5, old, first, frozen, added)
    optimizer.zero_grad()
    first.data = ones(2, 3, dtype=torch.float64)
    optimizer.param_groups[1]["params"][0] = replacement = ones(4)
    descend([first, frozen, replacement], optimizer=optimizer)
    assert all_are(0.5, first, added, replacement) and all_are(0, frozen)


def test_version_counter(descend, ones):
    param = ones(3, requires_grad=True)
    loss, address = (param**2).sum(), param.data_ptr()
    descend([param])
    assert param.data_ptr() == address
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (6e4, torch.float16),
        (1e20, torch.float32),
        (1e-25, torch.float32),
        (3e38, torch.float32),
        (2e-38, torch.float32),
    ],
)
def test_norm_range(target, ones, value, dtype):
    param, grad = ones(4, dtype=dtype), ones(4, dtype=dtype) * value
    assert norm_of(target, grad) == pytest.approx(2 * value, rel=1e-6, abs=0)
    optimizer = acss.SGD(
        [param], lr=0.0625, step_size=acss.Curvature(r_max=16), backend=target.backend
    )
    optimizer.step(handing_over(optimizer, [param], [grad]))
    assert param.tolist() == pytest.approx([0.5] * 4)


def test_norm_drift(target, ones):
    count = 2**18 if target.is_emulated else 2**24
    assert norm_of(target, ones(count) * 0.1) == pytest.approx(0.1 * count**0.5, rel=1e-7)


def test_repeatability(target, request):
    request.addfinalizer(lambda threads=torch.get_num_threads(): torch.set_num_threads(threads))
    request.addfinalizer(lambda isa=extension.current_isa(): extension.select_isa(isa))
    size = 50_001 if target.is_emulated or target.backend == "reference" else 10**7
    start = [[torch.randn(n, device=target.device) for n in (size, 77)] for _ in range(3)]
    settings = [(1, extension.current_isa())] * 2
    if target.backend == "cpu":
        settings += zip((2, 3, 5), extension.supported_isas() * 3, strict=False)
    results = []
    for threads, isa in settings:
        torch.set_num_threads(threads)
        extension.select_isa(isa)
        params = [param.clone() for param in start[0]]
        optimizer = acss.AdamW(params, backend=target.backend)
        optimizer.step(handing_over(optimizer, params, *start[1:]))
        results.append([*params, optimizer.stats.grad_norm, optimizer.stats.grad_change])
        assert_same(results[-1], results[0])


@pytest.mark.parametrize("as_tensor", [False, True])
def test_changing_lr(target, descend, step_size, ones, as_tensor):
    param, lr = ones(3, dtype=torch.float64), ones()
    optimizer = acss.SGD([param], lr=lr, step_size=step_size, backend=target.backend)
    for k in range(20):
        optimizer.param_groups[0]["lr"] = lr.fill_(k / 64) if as_tensor else k / 64
        descend([param], optimizer=optimizer)
    assert all_are(1 - 190 / 64, param)


def test_denormal_state_is_flushed_and_the_mode_restored():
    param = torch.ones(100_000)
    param.grad = torch.zeros_like(param)
    optimizer = acss.SGD([param], momentum=0.9, step_size=None)
    optimizer.state[param]["momentum_buffer"] = torch.full_like(param, 1e-40)
    optimizer.step()
    assert all_are(0, optimizer.state[param]["momentum_buffer"]) and all_are(1, param)
    assert (torch.full_like(param, 1e-38) / 100 > 0).all()


@pytest.mark.parametrize("case", ["SGD", "NAG", "Adagrad", "AdamW"])
@pytest.mark.parametrize("rule", [None, acss.Curvature(r_max=1e3)], ids=["plain", "probing"])
def test_sparse_gradients(target, case, rule):
    name, options = CASES[case]
    table = nn.Embedding(6, 3, sparse=True, device=target.device, dtype=torch.float64)
    rows, counts = torch.tensor([1, 1, 4], device=target.device), torch.tensor([0, 2, 0, 0, 1, 0])
    optimizer = getattr(acss, name)(
        table.parameters(), step_size=rule, backend=target.backend, **options
    )
    oracle = Oracle(name, table.parameters(), rule, **options)

    def closure():
        optimizer.zero_grad()
        table(rows).square().sum().backward()

    for _ in range(2):
        if name == "AdamW":
            with pytest.raises(RuntimeError, match="sparse"):
                optimizer.step(closure)
        else:
            optimizer.step(closure)
            oracle.step(lambda weights: [2 * weights[0] * counts[:, None].numpy()])
    oracle.assert_matches(table.parameters())


def test_complex_parameters_are_pairs_of_reals(target):
    param = torch.randn(5, dtype=torch.complex128, device=target.device, requires_grad=True)
    rule = acss.Curvature(r_max=1e4)
    optimizer, oracle = (
        acss.Adam([param], step_size=rule, backend=target.backend),
        Oracle("Adam", [param], rule),
    )
    for _ in range(2):
        optimizer.step(lambda: torch.view_as_real(param).pow(4).sum().backward())
        oracle.step(lambda weights: [4 * weights[0] ** 3])
    oracle.assert_matches([param])


def test_shared_memory(descend, ones):
    twice, buffer = ones(4), ones(12)
    with pytest.warns(UserWarning, match="duplicate"):
        descend([twice, twice])
    descend([buffer[::2], buffer[1::2]])
    assert all_are(0.5, twice, buffer)
    for params in ([buffer[:8], buffer[4:]], [buffer[::2], buffer[::3]], [buffer[:1].expand(3)]):
        with pytest.raises(ValueError, match="share memory"):
            descend(params)
    assert all_are(0.5, buffer)


@pytest.mark.parametrize("scope", ["global", "tensor"])
def test_a_gradient_in_only_one_evaluation(target, ones, scope):
    params, rule = [ones(3), ones(4), ones(5)], acss.Curvature(scope=scope)
    pair = [ones(3), 2 * ones(4), None], [ones(3) / 2, None, 3 * ones(5)]
    optimizer = acss.SGD(params, lr=0.1, weight_decay=0.1, step_size=rule, backend=target.backend)
    oracle, answers = Oracle("SGD", params, rule, lr=0.1, weight_decay=0.1), iter(pair)
    optimizer.step(handing_over(optimizer, params, *pair))
    oracle.step(lambda _: [None if grad is None else wide(grad) for grad in next(answers)])
    oracle.assert_matches(params, 1e-6)
    assert params[2].grad is None and all_are(2, params[1].grad)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("in_probe", [False, True])
def test_a_closure_that_raises(target, error, in_probe):
    param = torch.randn(50, dtype=torch.float64, device=target.device, requires_grad=True)
    optimizer, oracle = (
        acss.Adam([param], backend=target.backend),
        Oracle("Adam", [param], acss.Curvature()),
    )

    def closure(fails):
        param.pow(4).sum().backward()
        if fails and optimizer.probing == in_probe:
            raise error

    for _ in range(2):
        before = snapshot(optimizer)
        with pytest.raises(error):
            optimizer.step(lambda: closure(fails=True))
        assert_same(snapshot(optimizer), before)
        optimizer.step(lambda: closure(fails=False))
        oracle.step(lambda weights: [4 * weights[0] ** 3])
    oracle.assert_matches([param])


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        *[(acss.Curvature, "r_max", value) for value in (0, -1, math.nan, "10")],
        *[(acss.Curvature, "probe_every", value) for value in (0, 1.5, True)],
        (acss.Curvature, "scope", "layer"),
        (acss.Clipped, "max_norm", 0),
        (acss.Polyak, "f_star", math.nan),
        (acss.Polyak, "gamma", 0),
        (acss.Polyak, "max_step", -1),
        (acss.StronglyAdapted, "smoothness", "D"),
        (acss.StronglyAdapted, "rtol", 1),
        (acss.AutoLR, "steps", 0),
        (acss.SharpnessAware, "rho", 0.0),
        (acss.Curvature, "probe_every", "often"),
        (acss.AutoLR, "max_lr", -1.0),
        (acss.AutoLR, "weights", "old"),
    ],
)
def test_bad_step_size_arguments(rule, name, value):
    with pytest.raises(ValueError, match=name):
        rule(**{name: value})


def test_bad_optimizer_arguments():
    with pytest.raises(TypeError, match="step_size"):
        acss.SGD([torch.ones(1)], step_size=acss.Curvature)
    with pytest.raises(ValueError, match="backend"):
        acss.SGD([torch.ones(1)], backend="fast")
    with pytest.raises(RuntimeError, match="backend='cuda' cannot run on cpu"):
        acss.SGD([torch.ones(1)], backend="cuda")
    with pytest.raises(ValueError, match=r"lr must be finite|learning rate: nan"):
        acss.SGD([torch.ones(1)], lr=math.nan, step_size=None).step()
