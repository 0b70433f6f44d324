import copy
import gzip
import io
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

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
        ("AMSGrad", acss.AutoLR(steps=50)),
        ("AdamW", acss.Curvature(probe_every="auto")),
        ("AdamW", acss.SharpnessAware()),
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
        (lambda saved: saved["param_groups"][0]["acss"].update(version=4), "format version 4"),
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


def fixture(version):
    """Written by the code of that format, with every update rule, step-size rule and dtype. Each
    has the weights after six steps, and where three more steps took them. Never edit the files."""
    with gzip.open(Path(__file__).parent / "fixtures" / f"format_{version}.pt.gz") as file:
        saved = torch.load(io.BytesIO(file.read()), weights_only=True)
    return [each | {"version": version} for each in saved]


FORMAT_1 = fixture(1)
FORMAT_1_RULES = {
    "None": None,
    "Curvature": acss.Curvature(1e3),
    "held": acss.Curvature(1e3, 4, False),
    "held per tensor": acss.Curvature(1e3, 4, scope="tensor"),
    "Normalized": acss.Normalized(),
    "Clipped": acss.Clipped(0.5),
    "AutoLR": acss.AutoLR(),
    "Polyak": acss.Polyak(max_step=0.05),
    "StronglyAdapted": acss.StronglyAdapted(),
}


@pytest.mark.parametrize(
    "saved",
    FORMAT_1 + fixture(2),
    ids=lambda s: f"{s['version']}-{s['case']}-{s['rule']}-{s['weights'][0].dtype}",
)
def test_earlier_formats_resume(saved):
    params = [weight.clone().requires_grad_() for weight in saved["weights"]]
    optimizer = getattr(acss, CASES[saved["case"]][0])(
        params, step_size=FORMAT_1_RULES[saved["rule"]]
    )
    optimizer.load_state_dict(saved["state_dict"])
    close = {"rtol": 0, "atol": 0, "check_dtype": False}
    torch.testing.assert_close(
        optimizer.state_dict()["state"], saved["state_dict"]["state"], **close
    )

    def closure():
        optimizer.zero_grad()
        loss = sum((p.double().square() + p.double().pow(4) / 8).sum() for p in params)
        loss.backward()
        return loss

    if saved["rule"] == "AutoLR":  # which then found its rate in another way
        memory = saved["state_dict"]["param_groups"][0]["acss"]["memory"]
        optimizer.step(closure)
        assert (
            optimizer.stats.lr
            == dict(memory if saved["version"] == 1 else json.loads(memory))["rate"]
        )
        return
    for _ in range(3):
        optimizer.step(closure)
    tolerance = {2: 2e-2, 4: 1e-5, 8: 1e-12}[params[0].itemsize]
    for param, later in zip(params, saved["later"], strict=True):
        assert param.tolist() == pytest.approx(later, rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("probes", [0, 50], ids=["climbing", "settled"])
def test_auto_lr_carries_on_at_an_earlier_formats_rate(probes):
    param = torch.ones(4, 4)
    optimizer = acss.AdamW([param], step_size=acss.AutoLR())
    memory = [("rate", 1e-5), ("peak_lrs", [0.5]), ("probes", probes), ("steps", 400)]
    entry = {"version": 1, "step_size": "AutoLR", "counts": (0, 0), "memory": memory}
    group = optimizer.state_dict()["param_groups"][0] | {"lr": 0.25, "initial_lr": 1.0}
    optimizer.load_state_dict({"state": {}, "param_groups": [group | {"acss": entry}]})
    rates = []
    for _ in range(60):
        param.grad = param.clone()
        optimizer.step()
        rates.append(optimizer.stats.lr.item())
        optimizer.load_state_dict(optimizer.state_dict())
    assert rates[0] == 1e-5 / 4
    assert set(rates) == {rates[0]} if probes else rates[-1] > 100 * rates[0]


@pytest.mark.parametrize("case", CASES)
def test_without_a_rule_the_keys_are_torchs(case):
    def keys(module, **extra):
        model, (name, options) = network().float(), CASES[case]
        train(
            model,
            optimizer := getattr(module, name)(model.parameters(), **options, **extra),
            batches(1),
        )
        saved = optimizer.state_dict()
        return [set(part) for part in (saved, *saved["param_groups"], *saved["state"].values())]

    assert keys(acss, step_size=None) == keys(torch.optim)


ROUTES = {
    "plain": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
}


def resume_through_dcp(folder, route, make_saver, make_loader, dtype=torch.float64):
    """Returns the models of an unbroken run and of a resumed one."""

    def build(make):
        torch.manual_seed(0)
        model = network(dropout=0).to(dtype)
        model[1].bias.requires_grad_(False)
        # torch cannot flatten an empty group, nor load one into its own optimizers.
        empty = [{"params": []}] if route != "flattened" and make_saver is make_loader else []
        return model, make([*empty, {"params": model.parameters()}])

    def state_of(model, optimizer):
        optimizer.zero_grad()
        parts = get_state_dict(model, optimizer, options=ROUTES[route])
        return dict(zip(("model_state_dict", "optim_state_dict"), parts, strict=True))

    xs, first, second = batches(12), build(make_saver), build(make_loader)
    train(*first, xs[:7])
    saved = copy.deepcopy(state_of(*first))
    if route != "full":
        dcp.save(saved, checkpoint_id=folder)
        dcp.load(saved := state_of(*second), checkpoint_id=folder)
    set_state_dict(*second, **saved, options=ROUTES[route])
    train(*first, xs[7:]), train(*second, xs[7:])
    return first[0].state_dict(), second[0].state_dict()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
@pytest.mark.parametrize(
    "rule", [None, acss.Curvature(1e3), acss.Curvature(1e3, 3), acss.AutoLR()], ids=str
)
def test_distributed_checkpoints_in_one_process(rule, name, dtype, route, tmp_path):
    make = partial(getattr(acss, name), step_size=rule)
    assert_same(*resume_through_dcp(tmp_path, route, make, make, dtype))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("order", [1, -1], ids=["to torch", "from torch"])
def test_distributed_checkpoints_pass_to_and_from_torch(route, order, tmp_path):
    makers = [partial(acss.AdamW, step_size=None), torch.optim.AdamW][::order]
    torch.testing.assert_close(*resume_through_dcp(tmp_path, route, *makers))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_format_1_opens(tmp_path):
    saved = next(each for each in FORMAT_1 if each["rule"] == "held")
    dcp.save(saved["state_dict"], checkpoint_id=tmp_path)
    params = [weight.clone() for weight in saved["weights"]]
    optimizer = acss.AdamW(params, step_size=FORMAT_1_RULES["held"])
    optimizer.step(handing_over(optimizer, params, [torch.ones_like(param) for param in params]))
    dcp.load(loaded := optimizer.state_dict(), checkpoint_id=tmp_path)
    optimizer.load_state_dict(loaded)
    memory = json.loads(optimizer.state_dict()["param_groups"][0]["acss"]["memory"])
    assert memory == dict(saved["state_dict"]["param_groups"][0]["acss"]["memory"])
