import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import acss
from acss_kernels import backend_for, new_state, rule_options
from helpers import assert_same
from oracle import Oracle, wide

ops = torch.ops.acss


def arguments(device="cpu", backend=None):
    params, grads, probe_grads, saved = (
        [torch.randn(shape, dtype=torch.float64, device=device) for shape in ((3, 4), (), (70,))]
        for _ in range(4)
    )
    return {
        **{"params": params, "grads": grads, "probe_grads": probe_grads, "saved": saved},
        **{
            "state": new_state("adam", params),
            "rule": "adam",
            "options": rule_options("adam", eps=1.0),
        },
        **{"lr": torch.tensor(0.125, device=device), "backend": backend},
    }


def for_op(op, given):
    return {a.name: given[a.name] for a in op.default._schema.arguments if a.name in given}


def call(op, given, **more):
    return op(**for_op(op, given), **more)


def test_the_native_backend_is_the_default():
    assert backend_for("cpu") == "cpu"


def test_importing_loads_no_framework():
    names = "{'lightning', 'transformers', 'triton'}"
    subprocess.run(
        [sys.executable, "-c", f"import sys, acss; assert not {names} & set(sys.modules)"],
        check=True,
    )


def test_a_missing_extension_is_an_error():
    code = "import sys; sys.modules['_acss_native'] = None; import acss"
    assert (
        "pip install ."
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_the_ops_make_an_acss_step(target, fused, per_tensor):
    given = arguments(target.device, target.backend)
    rule = acss.Curvature(scope="tensor" if per_tensor else "global")
    oracle = Oracle("Adam", given["params"], rule, lr=0.125, eps=1.0)
    g, probe_g = (list(map(wide, given[name])) for name in ("grads", "probe_grads"))
    versions = [tensor._version for tensor in given["params"] + given["state"]]
    call(ops.probe, given)
    for moved, w, grad in zip(given["params"], oracle.weights, g, strict=True):
        assert wide(moved) == pytest.approx(w - 0.125 * grad)
    if fused:
        sums = call(ops.step, given, per_tensor=per_tensor)
    else:
        sums = call(ops.sums, given)
        call(ops.update, given, sums=sums, r_max=10.0, per_tensor=per_tensor)
    rows = [
        [(x * x).sum(), ((x - y) ** 2).sum(), (x * (x - y)).sum()]
        for x, y in zip(g, probe_g, strict=True)
    ]
    rows = torch.tensor(rows)
    torch.testing.assert_close(sums.cpu(), torch.cat([rows, rows.sum(0, keepdim=True)]))
    answers = iter([g, probe_g])
    oracle.step(lambda _: next(answers))
    oracle.assert_matches(given["params"])
    assert all(
        t._version > v for t, v in zip(given["params"] + given["state"], versions, strict=True)
    )


@pytest.mark.parametrize("op", [ops.probe, ops.sums, ops.update, ops.step], ids=str)
def test_opcheck(op):
    given = arguments()
    given["state"] = [tensor.clone() for tensor in given["state"]]
    torch.library.opcheck(op.default, (), for_op(op, given))


def test_fullgraph_compile_without_recompiling():
    def step(given):
        ops.probe(given["params"], given["grads"], given["saved"], given["lr"])
        return ops.step(**given)

    eager = arguments()
    torch.manual_seed(0)
    given, compiled = arguments(), torch.compile(step, fullgraph=True)
    for count in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_same(compiled(given), step(eager))
        given["lr"], eager["lr"] = given["lr"] / 2, eager["lr"] / 2
    assert_same(given["params"] + given["state"], eager["params"] + eager["state"])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shared", ["params", "grads", "saved"])
def test_compiled_views_of_one_buffer_are_right_or_refused(shared, dynamic):
    lists = {}
    for name, value in (("params", 3.0), ("grads", 2.0), ("saved", 0.0)):
        first, second = torch.full((30,), value).split([10, 20])
        lists[name] = [first if name == shared else first.clone(), second.view(4, 5)]
    torch.compiler.reset()
    probe = torch.compile(lambda *given: ops.probe(*given), dynamic=dynamic, fullgraph=True)
    if dynamic and shared != "grads":
        with pytest.raises(RuntimeError, match="several views of one buffer"):
            probe(*lists.values(), torch.tensor(0.5))
        expected = {"params": 3, "saved": 0}
    else:
        probe(*lists.values(), torch.tensor(0.5))
        expected = {"params": 2, "saved": 3}
    assert all(
        (tensor == value).all() for name, value in expected.items() for tensor in lists[name]
    )


def last(name, change):
    return lambda given: given[name].__setitem__(-1, change(given[name][-1]))


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda given: given["grads"].pop(), "grads has 2 tensors"),
        (lambda given: given["saved"].pop(), "saved has 2 tensors"),
        (lambda given: given["state"].pop(), "state has 8 tensors"),
        (last("grads", lambda t: t[1:]), r"grads\[2\] has shape"),
        (last("probe_grads", lambda t: t.view(7, 10)), r"probe_grads\[2\] has shape"),
        (last("grads", lambda t: t.float()), r"grads\[2\] has dtype"),
        (last("params", lambda t: t.long()), r"params\[2\] has dtype"),
        (last("state", lambda t: t.half()), r"state\[2\] has dtype"),
        (last("saved", lambda t: t.to("meta")), r"saved\[2\] is a meta"),
        (last("grads", freed), r"grads\[2\] has been freed"),
        (lambda given: given.update(grads=given["params"]), "share memory"),
        (lambda given: given.update(saved=given["params"]), "share memory"),
        (lambda given: given.update(rule="lion"), "rule must be one of"),
        (lambda given: given.update(options=[1.0]), "options must"),
        (lambda given: given.update(lr=torch.ones(2)), "lr must"),
        (lambda given: given.update(r_max=math.nan), "r_max must"),
        (lambda given: given.update(backend="gpu"), "backend must"),
    ],
)
def test_bad_arguments_are_named_before_any_write(target, damage, message):
    given = arguments(target.device, target.backend)
    watched = given["params"] + given["state"]
    before = [tensor.clone() for tensor in watched]
    damage(given)
    with pytest.raises((ValueError, TypeError), match=message):
        ops.step(**given)
    assert_same(watched, before)


def test_empty_lists():
    assert ops.sums([], []).tolist() == [[0, 0, 0]]


@settings(max_examples=300)
@given(st.data())
def test_no_views_make_an_op_write_outside_its_outputs(data):
    pool = torch.randn(64)
    shape = data.draw(st.lists(st.integers(0, 3), max_size=2))

    def view():
        own = shape if data.draw(st.integers(0, 9)) else [2]
        strides = [data.draw(st.integers(0, 4)) for _ in own]
        return own, strides, data.draw(st.integers(0, 45))

    layouts, before = [view() for _ in range(3)], pool.clone()
    param, grad, saved = (pool.as_strided(*layout) for layout in layouts)
    expected = before.clone()
    try:
        ops.probe([param], [grad], [saved], torch.tensor(0.5))
    except ValueError:
        pass
    else:
        w, g, _ = (before.as_strided(*layout) for layout in layouts)
        expected.as_strided(*layouts[0]).copy_(w - 0.5 * g)
        expected.as_strided(*layouts[2]).copy_(w)
    assert_same(pool, expected)
