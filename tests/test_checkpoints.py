import copy
import io

import pytest
import torch

import acss
from helpers import assert_same, batches, closure_of, handing_over, network, snapshot
from oracle import CASES


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def train(model, optimizer, xs):
    for x in xs:
        optimizer.zero_grad()
        optimizer.step(closure_of(model, x.to(next(model.parameters()))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("case", "step_size"),
    [
        ("HeavyBall", acss.Curvature(1e3, 4, scope="tensor")),
        ("NAdam", acss.Curvature()),
        ("Adagrad", None),
        ("AMSGrad", acss.AutoLR(3)),
        ("SGD", acss.StronglyAdapted()),
        ("SGD", acss.Polyak(max_step=0.1)),
    ],
    ids=str,
)
def test_resuming_is_bit_for_bit(case, step_size, dtype):
    (name, options), xs = CASES[case], batches(20)
    model = network(dropout=0).to(dtype)
    optimizer = getattr(acss, name)(model.parameters(), step_size=step_size, **options)
    train(model, optimizer, xs[:14])
    resumed_model = copy.deepcopy(model)
    resumed = getattr(acss, name)(resumed_model.parameters(), lr=0.7, step_size=step_size)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, optimizer, xs[14:])
    train(resumed_model, resumed, xs[14:])
    assert_same(snapshot(resumed), snapshot(optimizer))
    assert resumed.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("case", CASES)
def test_exchange_with_torch_optim(case):
    (name, options), xs = CASES[case], batches(6)
    model = network(dropout=0)
    stock_model = copy.deepcopy(model)
    train(stock_model, getattr(torch.optim, name)(stock_model.parameters(), **options), xs)
    state_dict = None
    for turn, part in enumerate(xs.split(2)):
        module, extra = (acss, {"step_size": None}) if turn == 1 else (torch.optim, {})
        optimizer = getattr(module, name)(model.parameters(), **options, **extra)
        if state_dict:
            optimizer.load_state_dict(state_dict)
        train(model, optimizer, part)
        state_dict = through_a_file(optimizer.state_dict())
    torch.testing.assert_close(model.state_dict(), stock_model.state_dict())


@pytest.mark.parametrize("live", [False, True])
def test_low_bits_and_scalars_survive_loading(target, live):
    def make():
        params = [torch.ones(s, dtype=torch.bfloat16, device=target.device) for s in ((), (1,))]
        return params, acss.SGD(
            params, lr=2**-12, momentum=1, step_size=None, backend=target.backend
        )

    params, optimizer = make()
    optimizer.step(handing_over(optimizer, params, [-param for param in params]))
    before, (other_params, other) = snapshot(optimizer), make()
    other.load_state_dict(
        optimizer.state_dict() if live else through_a_file(optimizer.state_dict())
    )
    assert_same(snapshot(other), before)
    assert other.state[other_params[0]]["low_bits"] == 2**11  # 1 + 2⁻¹²
    other.step(handing_over(other, other_params, [param.clone() for param in params]))
    assert other.state[other_params[0]]["low_bits"] == 2**11
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["state"][2].update(exp_avg=torch.ones(3)), "shape"),
        (lambda saved: saved["state"][2].update(step=torch.ones(2)), "one number"),
        (lambda saved: saved["state"][2].pop("exp_avg_sq"), "lacks"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "sizes"),
        (lambda saved: saved["param_groups"][0]["acss"].update(version=2), "format version 2"),
        (lambda saved: saved["param_groups"][0]["acss"].pop("memory"), "damaged"),
        (lambda saved: saved.pop("state"), "keys"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(damage, message):
    model = network()
    optimizer = acss.Adam(model.parameters())
    train(model, optimizer, batches(1))
    saved = through_a_file(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 5.0
    train(model, optimizer, batches(1))
    before = snapshot(optimizer)
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_hooks_see_the_whole_checkpoint():
    model, seen = network(), []
    optimizer = acss.Adam(model.parameters())
    train(model, optimizer, batches(1))
    optimizer.register_state_dict_post_hook(
        lambda _, d: seen.append("acss" in d["param_groups"][0])
    )
    optimizer.register_load_state_dict_pre_hook(lambda _, d: seen.append(len(d["state"])))
    optimizer.register_load_state_dict_post_hook(lambda opt: seen.append(len(opt.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [True, 5, 5]


def test_format_version_1_opens():
    """Never edit this checkpoint: a new format adds its own."""
    memory = (("curvature", [2.0]), ("age", 1), ("probe_length", 0.25))
    entry = {"version": 1, "step_size": "Curvature", "counts": (3, 4), "memory": memory}
    state = {"step": torch.tensor(7.0), "momentum_buffer": torch.tensor([2.0]).bfloat16()}
    state["low_bits"] = torch.tensor([2048], dtype=torch.int16)
    group = {"lr": 0.125, "momentum": 0.5, "dampening": 0, "weight_decay": 0, "nesterov": False}
    param = torch.ones(1, dtype=torch.bfloat16)
    optimizer = acss.SGD([param], step_size=acss.Curvature(probe_every=5))
    optimizer.load_state_dict(
        {"state": {0: state}, "param_groups": [group | {"params": [0], "acss": entry}]}
    )
    optimizer.step(handing_over(optimizer, [param], [torch.ones_like(param)]))
    # r = 1/(0.125 · 2) = 4, and the momentum becomes 0.5 · 2 + 4.
    assert param.item() == 1 - 0.125 * 5 and optimizer.state[param]["low_bits"] == 2**13
    assert (optimizer.stats.capped, optimizer.stats.skipped) == (3, 4)
