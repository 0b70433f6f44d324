"""`Curvature(probe_every="auto")`, and the counts of probes."""

import io

import pytest
import torch

import acss
from acss.step import Step
from helpers import assert_same, batches, closure_of, network

AUTO = acss.Curvature(probe_every="auto")


class Bowl:
    """A loss whose curvature and gradient the test sets. Its uncapped ratio is 1/(lr·curvature)."""

    def __init__(self, rule=AUTO, lr=1e-3):
        self.w, self.curvature, self.slope = torch.zeros(2, dtype=torch.float64), 1.0, 1.0
        self.optimizer = acss.SGD([self.w], lr, step_size=rule)

    def probing_steps(self, count):
        found = []
        for step in range(count):
            start = self.w.clone()

            def closure(start=start):
                self.w.grad = self.slope + self.curvature * (self.w - start)

            self.optimizer.step(closure)
            found += [step] * self.optimizer.stats.probed.item()
        return found


def test_far_above_the_cap_the_gap_doubles_up_to_128():
    bowl = Bowl()
    assert bowl.probing_steps(400) == [0, 2, 6, 14, 30, 62, 126, 254, 382]
    assert (bowl.optimizer.stats.probes, bowl.optimizer.stats.capped) == (9, 400)


def test_less_far_above_it_the_gap_stays_shorter():
    assert Bowl(lr=1 / 25.1).probing_steps(150)[-2:] == [102, 142]


@pytest.mark.parametrize(("r_max", "lr"), [(10, 1 / 19), (10, 0.5), (float("inf"), 1e-3)])
def test_near_or_below_the_cap_every_step_probes(r_max, lr):
    assert Bowl(acss.Curvature(r_max, "auto"), lr).probing_steps(9) == list(range(9))


def test_a_probe_that_finds_a_sharper_loss_goes_back_to_every_step():
    bowl = Bowl()
    bowl.probing_steps(10)
    bowl.curvature = 500.0
    assert bowl.probing_steps(8) == [4, 5, 6, 7]


@pytest.mark.parametrize(("factor", "expected"), [(0.1, []), (1.9, []), (2.1, [0]), (500, [0, 1])])
def test_a_rising_lr_brings_the_probe_forward(factor, expected):
    bowl = Bowl()
    bowl.probing_steps(70)
    bowl.optimizer.param_groups[0]["lr"] *= factor
    assert bowl.probing_steps(2) == expected


@pytest.mark.parametrize("lag", [0, 8], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize(("slope", "is_unusual"), [(1.5, False), (20.0, True), (0.01, True)])
def test_an_unusual_gradient_brings_the_probe_forward(slope, is_unusual, lag, monkeypatch):
    monkeypatch.setattr(Step, "lag", lag)
    bowl = Bowl()
    bowl.probing_steps(70)
    bowl.slope = slope
    assert bowl.probing_steps(1) == []
    bowl.slope = 1.0
    assert bowl.probing_steps(20) == [lag] * is_unusual


@pytest.mark.parametrize("lag", [0, 8], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("stop", [1, 40, 41, 45])
def test_resuming_is_bit_for_bit(stop, lag, monkeypatch):
    monkeypatch.setattr(Step, "lag", lag)

    def probing_steps(interrupts):
        bowl, found = Bowl(), []
        for step in range(70):
            if interrupts and step == stop:
                torch.save(bowl.optimizer.state_dict(), file := io.BytesIO())
                bowl.optimizer = acss.SGD([bowl.w], step_size=AUTO)
                bowl.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            bowl.slope = 50.0 if step == 39 else 1.0
            found += [step] * len(bowl.probing_steps(1))
        return found, bowl.optimizer.stats.probes.item(), bowl.w.tolist()

    assert probing_steps(interrupts=True) == probing_steps(interrupts=False)


@pytest.mark.parametrize("scope", ["global", "tensor"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("make", [acss.SGD, acss.AdamW])
def test_at_the_cap_the_weights_are_those_of_a_probe_on_every_step(make, dtype, scope):
    ends, probes = [], []
    for probe_every in (1, "auto"):
        torch.manual_seed(0)
        model, rule = network().to(dtype), acss.Curvature(probe_every=probe_every, scope=scope)
        optimizer = make(model.parameters(), 1e-4, step_size=rule)
        for x in batches(60, rows=64):
            optimizer.step(closure_of(model, x.to(dtype)))
        ends.append(model.state_dict())
        probes.append(optimizer.stats.probes)
    assert_same(*ends)
    assert probes[0] == 60 and probes[1] < 10


@pytest.mark.parametrize(
    ("rule", "probed"),
    [
        (None, []),
        (acss.AutoLR(), []),
        (acss.Curvature(probe_every=3), [0, 3]),
        (acss.SharpnessAware(), [0, 1, 2, 3, 4]),
    ],
    ids=str,
)
def test_stats_count_the_probes(rule, probed):
    bowl = Bowl(rule)
    assert bowl.probing_steps(5) == probed and bowl.optimizer.stats.probes == len(probed)
    bowl.optimizer.step_size = acss.Normalized()
    assert bowl.probing_steps(1) == [] and bowl.optimizer.stats.probes == len(probed)
